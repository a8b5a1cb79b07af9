"""Selection of the candidate models for a comparison."""

from collections.abc import Sequence

from fastrater.errors import InputError, format_option
from fastrater.fitting.options import choose_model
from fastrater.model.catalog import get_named_model
from fastrater.model.specification import Model
from fastrater.ratings import Ratings

_UTO_MODELS = ("mfrm", "patz1999", "ueno2008", "uto2016", "hrm")  # those that Uto and Ueno compare
_RATER_MODELS = (*_UTO_MODELS, "gmfrm", "full")
_POLYTOMOUS_MODELS = ("andrich", "grouped", "pcm", "person-style", "gpcm", "grm")
_DICHOTOMOUS_MODELS = ("rasch", "gpcm")

ModelSelection = str | Model | Sequence[str | Model] | None  # a string may hold several comma-separated names


def select_candidates(
    ratings: Ratings, models: ModelSelection, convention: str, rank: int | None = None
) -> list[Model]:
    """Return the requested models, or the defaults for the ratings' facets. `rank` applies to the low-rank ones."""
    candidates = _list_default_models(ratings, convention) if models is None else _resolve_models(ratings, models)
    if rank is not None and not any(model.rank for model in candidates):
        raise InputError(
            f"{format_option('rank', rank)} applies only to low-rank models, "
            f"and the {format_option('models')} option includes none."
        )
    return [choose_model(model, ratings, model.rank and rank) for model in candidates]


def _resolve_models(ratings: Ratings, selection: str | Model | Sequence[str | Model]) -> list[Model]:
    """Return the selected models, or raise InputError if there are none or two share a name."""
    if isinstance(selection, str):
        selection = selection.split(",")
    elif isinstance(selection, Model):
        selection = [selection]
    models = [choose_model(entry.strip() if isinstance(entry, str) else entry, ratings) for entry in selection if entry]
    if not models:
        raise InputError(
            f"The {format_option('models')} option names no model. Separate names with commas, as in mfrm,uto2016."
        )
    names = [model.name for model in models]
    if duplicate_names := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"The {format_option('models')} option includes {duplicate_names[0]} twice. Each model needs a unique name."
        )
    return models


def _list_default_models(ratings: Ratings, convention: str) -> list[Model]:
    """Return the default candidates, omitting each that reduces to an earlier one because a facet is absent."""
    names: Sequence[str]
    if "rater" in ratings.facets:
        names = _UTO_MODELS if convention == "paper" else _RATER_MODELS
    else:
        names = _DICHOTOMOUS_MODELS if ratings.store.sizes["category"] == 2 else _POLYTOMOUS_MODELS

    model_by_structure: dict[tuple[object, ...], Model] = {}
    for name in names:
        if name == "grouped" and "group" not in ratings.facets:
            continue
        model = choose_model(get_named_model(name).name, ratings)
        structure = (model.location, *model.slope_terms, model.thresholds, model.link, model.family)
        model_by_structure.setdefault(structure, model)
    return list(model_by_structure.values())
