"""Fair measures from ratings: item response models with rater parameters, at any size."""

import lazy_loader

__version__ = "0.2.0"

# The public names stand in __init__.pyi. Each is imported when first used, so a run loads only what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("ratings")  # `fastrater.ratings` works, but `import *` must not replace a user's variable of that name
