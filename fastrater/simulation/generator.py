"""Simulate ratings from a model, optionally contaminated by the rules of Uto and Ueno (2018, table 4)."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import polars as pl

from fastrater.errors import InputError, check_choice, check_count, format_option
from fastrater.families.registry import get_family
from fastrater.fitting.options import choose_model
from fastrater.inference.settings import MAX_SEED
from fastrater.model.catalog import get_named_model
from fastrater.model.data import ModelData, factorize_cells
from fastrater.model.layout import Layout
from fastrater.model.parameterization import Parameterization
from fastrater.model.prediction import PredictiveDistribution, sample_categories
from fastrater.model.specification import Model
from fastrater.model.terms import CONVENTIONS, ROLES, build_model_terms
from fastrater.model.transforms import compute_identified_parameters
from fastrater.ratings import Ratings, Scale
from fastrater.ratings.scale import MAX_CATEGORIES
from fastrater.simulation.designs import generate_design

_MAX_ELEMENTS_PER_FACET = 10**9

# The facets that each contamination rule acts on. `simulate` describes the rules.
_RULE_FACETS = {"A": ["rater"], "B": ["item"], "C": ["rater"], "D": ["item"], "E": ["item", "rater"]}
_COMBINED_RULE = "F"
_CONTAMINATED_ELEMENT_PROPORTION = 0.6
_CONTAMINATED_RATING_PROPORTION = 0.7  # within each contaminated element


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Ratings):
    """Simulated ratings, with the true parameters. `simulate` returns it, and it is accepted wherever `Ratings` is.

    Attributes:
        truth: the true values of each quantity, by its name in fit.h5, such as "person" or "rater". They have the
            element order and the origin of a fit's tables, so they can be compared directly with the estimates.
    """

    truth: dict[str, np.ndarray] = field(default_factory=dict)

    def to_integer_frame(self) -> pl.DataFrame:
        """Return the rows of `frame` with integer ids and scores, which use less memory and are faster to write."""
        assert self.scale is not None
        ids = {name: facet.ids.cast(pl.Int32).gather(facet.codes) for name, facet in self.facets.items()}
        return pl.DataFrame(ids | {"score": pl.Series(self.categories).cast(pl.Int32) + int(self.scale.scores[0])})


def simulate(
    model: str | Model = "mfrm",
    *,
    persons: int = 100,
    items: int = 5,
    raters: int | None = None,
    categories: int | None = None,
    design: str = "complete",
    panel: int | None = None,
    items_each: int | None = None,
    bias: str | None = None,
    person_sd: float = 1.0,
    rank: int | None = None,
    convention: str = "default",
    seed: int = 0,
) -> Simulation:
    """Draw a model's true parameters, and return ratings simulated from them.

    Ids start at 1. Scores run from 1 to `categories`, or are 0 and 1 if there are two categories.

    Args:
        model: a model's name (see `fastrater models`), or a `Model`.
        persons: the number of persons.
        items: the number of items.
        raters: the number of raters. The default is 5 if the model has raters, and otherwise 0: no rater column.
        categories: the number of score categories. The default is 5, unless the model requires another number.
        design: how raters are assigned to performances (a person's work on one item).
            "complete": every rater rates every performance.
            "judge-pair": two random raters per performance.
            "person-pair": two random raters per person.
            "rotating": two consecutive raters per person, in rotation.
            "linked": one rater per person, and every rater for a tenth of the persons.
        panel: the number of raters per performance, if the design is not complete. The default is 2, or 1 if linked.
        items_each: the number of randomly chosen items per person. The default is every item.
        bias: a rule of Uto and Ueno (2018, table 4) that contaminates 70% of the ratings of 60% of the raters, items
            or their pairs. "A": inconsistent raters. "B": items with low discrimination. "C": raters who use only two
            scores. "D": items that receive only two scores. "E": severity that varies by item. "F": all of these.
        person_sd: the SD of the abilities, in logits. If the model has slopes, this is their common slope.
        rank: the number of latent factors of a low-rank model.
        convention: "default", or "paper" to draw every parameter of Uto and Ueno's models from their priors.
        seed: the random seed. The same arguments give the same ratings.

    Raises:
        InputError: if an argument is out of range, or does not apply to the model or the design.
    """
    specification = model if isinstance(model, Model) else get_named_model(model)
    if raters is None:
        raters = 5 if "rater" in specification.facets else 0
    if categories is None:
        categories = specification.categories or 5
    check_count("persons", persons, 1, _MAX_ELEMENTS_PER_FACET)
    check_count("items", items, 1, _MAX_ELEMENTS_PER_FACET)
    check_count("raters", raters, 0, _MAX_ELEMENTS_PER_FACET)
    check_count("categories", categories, 2, MAX_CATEGORIES)
    check_count("seed", seed, 0, MAX_SEED)
    check_choice("convention", convention, CONVENTIONS)
    if not 0 < person_sd < 100:
        raise InputError(f"{format_option('person_sd')} must be between 0 and 100, not {person_sd}.")

    rng = np.random.default_rng(seed)
    columns: dict[str, Any] = generate_design(design, persons, items, raters, panel, items_each, rng)
    if "group" in specification.facets:
        columns["group"] = (columns["item"] + 1) % 2 + 1
    scale = Scale.parse(f"1-{categories}" if categories > 2 else "0-1")
    ratings = Ratings.from_arrays(**columns)
    # Building the layout requires scores, so these placeholders are used until the scores are drawn.
    ratings = ratings.with_categories(np.arange(len(ratings)) % 2, scale)

    specification = choose_model(model, ratings, rank)
    uses_paper_priors = convention == "paper" and specification.paper == "uto"
    terms = build_model_terms(specification, "paper" if uses_paper_priors else "default", categories - 1)
    layout = ModelData.build(specification.link, terms, ratings.store, None).layout
    if uses_paper_priors:
        constrained, log_sd = _sample_prior_parameters(layout, rng)
    else:
        constrained, log_sd = _sample_typical_parameters(layout, person_sd, rng)
    distribution, family_truth = get_family(specification).sample_truth(specification, layout, constrained, rng)
    ratings = sample_scores(ratings, distribution, rng)
    truth = compute_identified_parameters(layout, constrained, log_sd) | family_truth
    if bias:
        ratings = contaminate_ratings(ratings, bias, rng)
    return Simulation(**{member.name: getattr(ratings, member.name) for member in fields(Ratings)}, truth=truth)


def sample_scores(design: Ratings, distribution: PredictiveDistribution, rng: np.random.Generator) -> Ratings:
    """Return the rows of `design`, with scores drawn from `distribution`."""
    codes = {name: facet.codes.astype(np.int32) for name, facet in design.facets.items()}
    return design.with_categories(sample_categories(distribution.iterate_probabilities(codes), len(design), rng))


def contaminate_ratings(ratings: Ratings, rule: str, rng: np.random.Generator) -> Ratings:
    """Replace 70% of the ratings of 60% of the raters, items or (item, rater) pairs (Uto and Ueno 2018, table 4).

    Rules A and B substitute uniformly random categories. C and D substitute one of two random categories, according to
    whether the rating is above its element's mean. E adds one random offset. F applies A to E in order.
    """
    rule = rule.upper()
    check_choice("bias", rule, [*_RULE_FACETS, _COMBINED_RULE])
    assert ratings.categories is not None and ratings.scale is not None
    categories = ratings.categories.astype(np.int16)
    category_count = len(ratings.scale)
    for single_rule in _RULE_FACETS if rule == _COMBINED_RULE else [rule]:
        if "rater" in _RULE_FACETS[single_rule] and "rater" not in ratings.facets:
            raise InputError(f"{format_option('bias', rule)} needs raters.")
        facets = [ratings.facets[name] for name in _RULE_FACETS[single_rule]]
        keys, elements = factorize_cells([facet.codes for facet in facets], [len(facet.ids) for facet in facets])
        is_element_selected = rng.permutation(len(keys)) < round(_CONTAMINATED_ELEMENT_PROPORTION * len(keys))
        rating_counts = np.bincount(elements)
        replacement_counts = np.rint(_CONTAMINATED_RATING_PROPORTION * rating_counts)
        is_replaced = is_element_selected[elements] & (rank_within_groups(elements, rng) < replacement_counts[elements])
        if single_rule in "AB":
            replacements = rng.integers(category_count, size=len(categories))
        elif single_rule in "CD":
            low_category, high_category = np.sort(rng.choice(category_count, 2, replace=False))
            element_means = np.bincount(elements, categories) / rating_counts
            replacements = np.where(categories > element_means[elements], high_category, low_category)
        else:
            offset = rng.choice([-1, 1]) * rng.integers(1, category_count)
            replacements = np.clip(categories + offset, 0, category_count - 1)
        categories[is_replaced] = replacements[is_replaced]
    return ratings.with_categories(categories)


def rank_within_groups(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each row's 0-based rank in a random permutation of its group. `groups` [row] holds group indices."""
    row_count = len(groups)
    order = rng.permutation(row_count)
    # Sorting packed (group, index) keys is a stable argsort by group, but faster.
    keys = np.sort(groups[order].astype(np.int64) << 32 | np.arange(row_count))
    order = order[keys & 0xFFFFFFFF]
    group_sizes = np.bincount(groups)
    group_starts = np.cumsum(group_sizes) - group_sizes
    ranks = np.empty(row_count, np.int64)
    ranks[order] = np.arange(row_count) - np.repeat(group_starts, group_sizes)
    return ranks


def _sample_prior_parameters(
    layout: Layout, rng: np.random.Generator, log_sd: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return constrained values [parameter] drawn from the prior, and `log_sd` [term], by default the prior's."""
    parameterization = Parameterization(layout)
    if log_sd is None:
        log_sd = parameterization.prior.log_sd
    return parameterization.constrain(parameterization.prior.sample_parameters(log_sd, rng)), log_sd


def _sample_typical_parameters(
    layout: Layout, person_sd: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from the prior, and then set the intercepts to typical values.

    The priors of the mean, the common slope and the shared thresholds are too wide to give realistic ratings.
    """
    sd = np.array([person_sd if term.is_ability and term.is_sd_estimated else term.sd for term in layout.terms])
    constrained, log_sd = _sample_prior_parameters(layout, rng, np.log(sd))
    half_width = min((layout.threshold_count - 1) / 2, 2) * (1.25 if layout.link == "cumulative" else 1)
    typical_intercepts = {
        "location": 0,
        "slope": np.log(person_sd),
        "thresholds": np.linspace(-half_width, half_width, layout.threshold_count),
    }
    for role in ROLES:
        if intercept := layout.get_intercept_term(role):
            layout.get_term_view(intercept, constrained)[:] = typical_intercepts.get(role, intercept.mean)
    return constrained, log_sd
