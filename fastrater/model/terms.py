"""The expansion of a model's formulas into terms, each with its prior, its constraint and its reporting rule.

docs/models.md tabulates the priors of both conventions. Equation numbers refer to Uto and Ueno (2018).
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from fastrater.errors import InputError, format_option
from fastrater.model.specification import FacetTuple, Model
from fastrater.ratings.text import sanitize_name

Role = Literal["location", "slope", "thresholds", "shift", "spread"]
type PriorMeanKind = Literal["level", "even", "uto"]

CONVENTIONS = ("default", "paper")
UNPOOLED_SD = 5.0
FLAT_SD = 1000.0
# With a larger SD, rounding error dominates the gradient in the directions that only the prior identifies.
_MARGINAL_FLAT_SD = 100.0


@dataclass(frozen=True)
class RoleProperties:
    """The properties of a role that the layout and the estimators depend on.

    Attributes:
        initial_sd: of the noise that disperses the chains' initial values, so that R-hat detects poor mixing.
        is_measure: its values are the elements' measures, so a term is named after its facets alone.
        is_logarithmic: its values are the logarithms of the reported quantities.
        is_auxiliary: it does not enter the link. This package lays it out, gives it a prior and reports it, and the
            model's family supplies its likelihood.
        scale_role: the logarithmic role whose mean m scales the likelihood's precision for this role, by the factor
            exp(2 * scale_exponent * m).
    """

    initial_sd: float
    is_measure: bool = False
    is_logarithmic: bool = False
    is_auxiliary: bool = False
    scale_role: Role | None = None
    scale_exponent: int = 0


ROLES: dict[Role, RoleProperties] = {  # in the order of an element's slots
    "location": RoleProperties(0.5, is_measure=True, scale_role="slope", scale_exponent=1),
    "slope": RoleProperties(0.2, is_logarithmic=True),
    "thresholds": RoleProperties(0.05, scale_role="slope", scale_exponent=1),
    # The bias and the noise SD of a rater in the hierarchical rater model.
    "shift": RoleProperties(0.1, is_measure=True, is_auxiliary=True, scale_role="spread", scale_exponent=-1),
    "spread": RoleProperties(0.1, is_logarithmic=True, is_auxiliary=True),
}


@dataclass(frozen=True)
class Term:
    """One parameter, or one set of thresholds, per element of some facets, with the prior N(mean, sd^2).

    Attributes:
        role: a key of `ROLES`.
        facets: empty for the role's intercept: the mean ability, the common slope or the shared thresholds.
        is_sd_estimated: the term is partially pooled, and its log SD has the prior N(log(sd), 1).
        sign: 1 if the term is added, or -1 if it is subtracted.
        is_first_rater_fixed: the first rater's parameters are 0. For thresholds, that rater's first threshold is -1.
        is_centered: it is reported with mean 0, and the intercept absorbs the mean.
        includes_intercept: it is reported with the intercept added.
        linear_trend_sd: the prior SD of a linear trend from -1 to 1 across the thresholds, in units of `sd`.
        prior_mean_kind: the thresholds' prior mean: "level" is 0, "even" is evenly spaced, and "uto" is equation 17.
    """

    role: Role
    facets: FacetTuple
    sd: float
    is_sd_estimated: bool = False
    mean: float = 0.0
    sign: int = 1
    is_first_rater_fixed: bool = False
    is_centered: bool = False
    includes_intercept: bool = False
    linear_trend_sd: float = 0.0
    prior_mean_kind: PriorMeanKind = "level"

    @property
    def file_stem(self) -> str:
        """Its facets, joined into a valid file name and variable name."""
        return "_x_".join(map(sanitize_name, self.facets))

    @property
    def role_properties(self) -> RoleProperties:
        """The entry of `ROLES` for its role."""
        return ROLES[self.role]

    @property
    def name(self) -> str:
        """The name of its estimates and draws, such as "rater" or "item_slope"."""
        if self.role_properties.is_measure:
            return self.file_stem or "person_mean"
        return f"{self.file_stem}_{self.role}" if self.facets else self.role

    @property
    def is_logarithmic(self) -> bool:
        """Whether its values are the logarithms of the reported quantities."""
        return self.role_properties.is_logarithmic

    @property
    def is_auxiliary(self) -> bool:
        """Whether it does not enter the link, so that the model's family supplies its likelihood."""
        return self.role_properties.is_auxiliary

    @property
    def is_ability(self) -> bool:
        """Whether it holds the persons' measures."""
        return self.role == "location" and self.facets == ("person",)


def adapt_model_to_facets(model: Model, facets: Collection[str]) -> Model:
    """Return a named model without the facets that are not in `facets`, and with each additional one subtracted."""

    def format_available_terms(terms: Collection[FacetTuple]) -> list[str]:
        term_texts = (":".join(name for name in term if name in facets) for term in terms)
        return list(dict.fromkeys(filter(None, term_texts)))

    additional_facets = [name for name in facets if name not in ("item", "rater", *model.facets)]
    for name in additional_facets:
        if re.search(r":|\s[-+]\s", name):
            raise InputError(f"A facet's name cannot contain ':', ' + ' or ' - ', as '{name}' does. Rename the column.")
    return replace(
        model,
        location=" - ".join(format_available_terms(model.location_signs) + additional_facets),
        slope=" * ".join(format_available_terms(model.slope_terms)) or ("1" if model.slope else ""),
        thresholds=" + ".join(format_available_terms(model.threshold_terms)),
    )


def build_model_terms(
    model: Model, convention: str, threshold_count: int, flat_priors: bool = False
) -> tuple[Term, ...]:
    """Return the model's terms, with the priors and constraints of `convention`.

    Args:
        threshold_count: the number of categories minus 1. A single threshold sums to 0, so it gets no term.
        flat_priors: whether to make every prior except the abilities' nearly flat.
    """
    _check_category_count(model, threshold_count + 1)
    if convention == "paper" and model.paper == "uto":
        terms = _build_uto_terms(model, threshold_count)
    else:
        terms = _build_pooled_terms(model)
    if model.family == "hierarchy":
        terms = _add_rater_stage_terms(terms, model, convention, threshold_count)
    if convention == "paper" and model.paper != "uto":
        terms = [
            _fix_prior_sd(term, 1.0 if term.role == "slope" else UNPOOLED_SD) if term.is_sd_estimated else term
            for term in terms
        ]
    if flat_priors:
        terms = [term if term.is_ability else _fix_prior_sd(term, _MARGINAL_FLAT_SD) for term in terms]
    return tuple(term for term in terms if threshold_count > 1 or term.role != "thresholds")


def build_jmle_terms(model: Model, threshold_count: int) -> tuple[Term, ...]:
    """Return the terms for joint maximum likelihood, with flat priors: one per facet, and one for the thresholds."""
    _check_category_count(model, threshold_count + 1)
    has_interaction = any(len(facets) > 1 for facets in [*model.location_signs, *model.threshold_terms])
    if model.slope or model.link != "adjacent" or has_interaction:
        raise InputError(
            f"{format_option('method', 'jmle')} is for the Rasch family: the adjacent link, with no slopes or "
            f"interactions. The model {model.name} is not in it. Use mcmc or em."
        )
    if len(model.threshold_terms) > 1 or ("person",) in model.threshold_terms:
        raise InputError(
            f"With {format_option('method', 'jmle')} thresholds can vary by one facet, other than persons, "
            f"not by '{model.thresholds}'. Use mcmc or em."
        )

    signs = model.location_signs | _find_implied_locations(model)
    terms = [Term("location", facets, FLAT_SD, sign=sign) for facets, sign in signs.items()]
    if threshold_count > 1:
        terms += [Term("thresholds", facets, FLAT_SD) for facets in model.threshold_terms or [()]]
    return tuple(terms)


def _check_category_count(model: Model, category_count: int) -> None:
    if model.categories not in (None, category_count):
        raise InputError(f"{model.name} needs {model.categories} categories, and these scores have {category_count}.")


def _find_implied_locations(model: Model) -> dict[FacetTuple, int]:
    """Return the sign of a location term for items or raters that have only thresholds, whose mean is their measure."""
    return {
        facets: -1
        for facets in model.threshold_terms
        if facets in [("item",), ("rater",)] and facets not in model.location_signs
    }


def _build_pooled_terms(model: Model) -> list[Term]:
    """Return the terms of the default convention: an intercept per role, and partially pooled deviations from it."""
    signs = model.location_signs
    main_effect_signs = {(name,): sign for facets, sign in signs.items() for name in facets}
    terms = [
        Term("location", (), 5.0),
        Term("location", ("person",), 1.0, is_sd_estimated=not model.slope, includes_intercept=True),
    ]
    for facets, sign in (main_effect_signs | _find_implied_locations(model) | signs).items():
        if facets != ("person",):
            is_main_effect = len(facets) == 1
            sd = math.exp(-0.5 if is_main_effect else -1)
            terms.append(
                Term("location", facets, sd, is_sd_estimated=True, mean=0, sign=sign, is_centered=is_main_effect)
            )

    if model.slope:
        terms.append(Term("slope", (), 1.0))
    terms += [
        Term("slope", facets, 0.3, is_sd_estimated=True, is_centered=True, includes_intercept=facets == ("item",))
        for facets in model.slope_terms
    ]

    prior_mean_kind: PriorMeanKind = "even" if model.link == "cumulative" else "level"
    terms.append(Term("thresholds", (), 2.5, linear_trend_sd=2.0, prior_mean_kind=prior_mean_kind))
    terms += [
        Term("thresholds", facets, 0.3, is_sd_estimated=True, includes_intercept=True, linear_trend_sd=2.0)
        for facets in model.threshold_terms
    ]
    return terms


def _build_uto_terms(model: Model, threshold_count: int) -> list[Term]:
    """Return the terms of equations 14 to 17. Each set of thresholds is split into a location and deviations."""
    is_ordered = model.link == "cumulative"
    terms = [
        Term("location", facets, 1.0, sign=sign, is_first_rater_fixed="rater" in facets)
        for facets, sign in model.location_signs.items()
    ]
    # The SD of a set's mean. Ordered thresholds have the covariance 0.16 + 0.09 I (equation 17).
    threshold_mean_sd = math.sqrt(0.16 + 0.09 / threshold_count) if is_ordered else 1 / math.sqrt(threshold_count)
    terms += [
        Term("location", facets, threshold_mean_sd, sign=-1, is_first_rater_fixed="rater" in facets)
        for facets in _find_implied_locations(model)
    ]
    for facets in model.slope_terms or ([()] if model.slope else []):
        if "rater" in facets:
            terms.append(Term("slope", facets, 0.5, is_first_rater_fixed=True))
        else:
            terms.append(Term("slope", facets, 0.4, mean=0.1))
    for facets in model.threshold_terms or [()]:
        if is_ordered:
            terms.append(Term("thresholds", facets, 0.3, is_first_rater_fixed="rater" in facets, prior_mean_kind="uto"))
        else:
            terms.append(Term("thresholds", facets, 1.0))
    return terms


def _add_rater_stage_terms(terms: list[Term], model: Model, convention: str, threshold_count: int) -> list[Term]:
    """Replace the raters' location with the bias (shift) and noise SD (spread) of the hierarchical rater model.

    Both are in units of categories and are identified by the data, so they have no constraint.
    """
    rater = ("rater",)
    if rater not in model.location_signs:
        raise InputError(
            f"{model.name} is a model of raters, and these ratings have none. "
            f"Name their column with the {format_option('rater')} option."
        )
    terms = [term for term in terms if term.facets != rater]
    # With one performance per person, the thresholds reproduce the ideal categories' frequencies at any ability SD.
    if len(model.location_signs) == 2:
        terms = [replace(term, is_sd_estimated=False) if term.is_ability else term for term in terms]
    if convention == "paper":
        return [*terms, Term("shift", rater, 1.0), Term("spread", rater, 0.5)]

    median_noise_sd = 0.2 + threshold_count / 10
    return [
        *terms,
        Term("shift", rater, median_noise_sd / 2, is_sd_estimated=True),
        Term("spread", (), 0.7, mean=math.log(median_noise_sd)),
        Term("spread", rater, 0.3, is_sd_estimated=True, includes_intercept=True),
    ]


def _fix_prior_sd(term: Term, sd: float) -> Term:
    """Return the term unpooled, with the prior SD `sd`. Raise InputError if only pooling identifies it."""
    if term.is_sd_estimated and term.role == "location" and len(term.facets) > 1:
        raise InputError(
            f"Only pooling identifies the interaction {':'.join(term.facets)} separately from its main effects, "
            "so it needs the default priors."
        )
    return replace(term, is_sd_estimated=False, sd=sd)
