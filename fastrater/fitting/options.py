"""Selection of the model and the settings, from the user's options and the defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastrater.errors import InputError, check_choice, format_option
from fastrater.families.registry import get_family
from fastrater.inference.settings import METHODS, Settings
from fastrater.model.catalog import get_named_model
from fastrater.model.max_categories import parse_max_scores
from fastrater.model.specification import Model
from fastrater.model.terms import adapt_model_to_facets
from fastrater.ratings.ratings import FitInput


def choose_model_and_settings(
    ratings: FitInput,
    model: str | Model | None,
    model_options: Mapping[str, Any],
    estimation_options: Mapping[str, Any],
) -> tuple[Model, Settings]:
    """Resolve each option, in order of precedence: the user, the specification file, the family, the global default.

    Both mappings are keyed by the keywords of `fit`. A value of None means that the option was not passed.
    """
    options = {name: value for name, value in estimation_options.items() if value is not None}
    specification_defaults = ratings._fit_defaults
    flat_priors = options.get("flat_priors", False)
    requested_method = options.get("method")
    if requested_method is None and not model and not flat_priors:  # the file's method applies only to its model
        requested_method = specification_defaults.get("method")
    if not model and "model" in specification_defaults:
        model = Model(**specification_defaults["model"], name="specification")
    model = choose_model(model, ratings, **model_options)

    family = get_family(model)
    method = family.choose_method(requested_method, flat_priors, ratings.account.used)
    check_choice("method", method, METHODS)
    for name in METHODS[method].exclusive_options:
        if name in specification_defaults:
            options.setdefault(name, specification_defaults[name])
    settings = Settings(
        method=method,
        convention=options.get("convention", "default"),
        seed=options.get("seed", 0),
        chain_count=options.get("chains", family.default_chain_count),
        warmup_sweep_count=options.get("warmup", family.default_warmup_sweep_count),
        draw_count=options.get("draws"),
        flat_priors=flat_priors,
        item_top=parse_max_scores(options.get("item_top")),
        noncenter=options.get("noncenter"),
        unused=options.get("unused"),
    )
    return model, settings


def choose_model(model: str | Model | None, ratings: FitInput, rank: int | None = None, **components: Any) -> Model:
    """Return the model to fit, or raise InputError if `ratings` lacks one of its facets.

    Args:
        model: a `Model`, a name from the catalogue, or None for the default.
        rank: replaces the rank of a low-rank model.
        **components: `location`, `slope`, `thresholds` or `link`. Any that is not None makes a custom model.
    """
    if not isinstance(model, Model):
        default_name = "mfrm" if "rater" in ratings.facets else "andrich"
        model = adapt_model_to_facets(get_named_model(model or default_name), ratings.facets)
    if overrides := {name: value for name, value in components.items() if value is not None}:
        if model.family:
            raise InputError(
                f"The {format_option(next(iter(overrides)))} option cannot change {model.name}, "
                "which is not of the form that custom models have."
            )
        model = replace(model, name="custom", purpose="", paper="linacre", **overrides)
    if rank is not None:
        if model.rank is None:
            raise InputError(
                f"The {format_option('rank')} option is for the low-rank models, and {model.name} is not one."
            )
        model = replace(model, rank=rank)
    for facet in model.facets:
        if facet not in ratings.facets:
            raise InputError(
                f"The model has '{facet}', but the facets of the data are {', '.join(ratings.facets)}. "
                f"Add a column with the {format_option('facet')} option, and put spaces around + and -."
            )
    return model
