"""Models as data, and their binding to ratings. All estimators share this package.

A `Model` (specification, catalog) expands to `Term`s with priors (terms). A `Layout` assigns their values to one flat
array (layout), and `ModelData` binds that to the ratings (data) in the types that the kernels read (design).
"""
