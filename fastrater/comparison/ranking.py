"""The ranking of assessed models, and its interpretation in a few sentences."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import polars as pl

from fastrater.comparison.criteria import Assessment
from fastrater.errors import format_option
from fastrater.fitting.interface import Fit, get_fit_state
from fastrater.fitting.state import FitState
from fastrater.results.text import format_table
from fastrater.statistics.columns import DECIMAL_COUNT

CRITERIA = {"loo": "PSIS-LOO", "waic": "WAIC", "held-out": "the log-likelihood of held-out ratings"}

_MIN_SIGNIFICANT_Z = 2.0
_MAX_UNRELIABLE_PROPORTION = 0.01  # of the ratings
_MIN_VARIANCE_RATIO = 2.0  # the variance between elements, divided by their mean error variance
_PRINTED_COLUMNS = (
    *("model", "elpd", "difference", "difference_se", "log_loss", "rmse", "unreliable"),
    *("waic", "aic", "bic", "log_marginal", "parameters"),
)

# The description of each effect, and the names of the parameters that can represent it.
_RATER_EFFECTS = {
    "raters differ in consistency": ("rater_slope", "rater_spread"),
    "raters differ in their use of the scale": ("rater_thresholds",),
    "a rater's severity changes from item to item": ("item_x_rater",),
    "a performance's raters agree more than ability explains": ("ideal",),
}
_OTHER_EFFECTS = {
    "items differ in discrimination": ("item_slope",),
    "items have separate rating scales": ("item_thresholds", "group_thresholds"),
    "persons differ in their use of the scale": ("person_thresholds",),
}
_RATER_EFFECT_PARAMETERS = tuple(name for names in _RATER_EFFECTS.values() for name in names)

type _Row = dict[str, Any]  # of the comparison table


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A ranking of models, as returned by `fastrater.compare`. Print it for a summary; indexing it indexes `table`.

    Attributes:
        table: a row for each model, best first, with the same contents as comparison.csv. `elpd` is the expected log
            predictive density and `se` its standard error. `difference` is `elpd` minus that of the best model, and
            `difference_se` its paired standard error.
        verdict: the interpretation of the ranking, in a few sentences.
        fits: each model's fit, by name. With the criterion "held-out", the fits exclude the last evaluated fold.
    """

    table: pl.DataFrame
    verdict: str
    fits: dict[str, Fit]
    _criterion: str
    _rating_count: int  # the number of ratings that the criterion sums over

    @property
    def best(self) -> str:
        """The name of the model with the highest expected log predictive density."""
        return self.table["model"][0]

    @property
    def converged(self) -> bool:
        """Whether every fit converged."""
        return bool(self.table["converged"].all())

    @overload
    def __getitem__(self, key: str) -> pl.Series: ...

    @overload
    def __getitem__(self, key: int | slice | list[int] | list[str]) -> pl.DataFrame: ...

    @overload
    def __getitem__(self, key: tuple[Any, Any]) -> Any: ...

    def __getitem__(self, key: Any) -> Any:
        """Return `table[key]`, such as the column of that name."""
        return self.table[key]

    def __len__(self) -> int:
        """Return the number of models."""
        return len(self.table)

    def __repr__(self) -> str:
        """Return a title, the main columns of the table, and the interpretation."""
        printed_table = self.table.select(name for name in _PRINTED_COLUMNS if name in self.table.columns)
        convention = get_fit_state(self.fits[self.best]).metadata.settings.convention
        if self._criterion == "held-out":
            exceptions = ", except for aic, bic, log_loss and rmse"
        else:
            exceptions = "" if convention == "paper" else ", except for aic, bic"
        title = (
            f"Ranked by {CRITERIA[self._criterion]} (elpd), over {self._rating_count:,} ratings. "
            f"Larger is better{exceptions}."
        )
        return "\n\n".join([title, format_table(printed_table, 1, log_loss=4, rmse=4), self.verdict])


def rank_models(assessments: list[Assessment], criterion: str) -> Comparison:
    """Rank the models by the sum of their log predictive densities, whose standard error is sqrt(n) times their SD."""
    ranked = sorted(assessments, key=lambda assessment: -assessment.log_densities.sum())
    best_log_densities = ranked[0].log_densities
    rating_count = len(best_log_densities)
    rows: list[_Row] = []
    for assessment in ranked:
        differences = assessment.log_densities - best_log_densities
        rows.append(
            {
                "model": assessment.state.metadata.model.name,
                "elpd": assessment.log_densities.sum(),
                "se": assessment.log_densities.std() * math.sqrt(rating_count),
                "difference": differences.sum(),
                "difference_se": differences.std() * math.sqrt(rating_count),
                **assessment.criteria,
                "converged": assessment.converged,
            }
        )
    float_columns = pl.selectors.by_dtype(pl.Null, pl.Float64)
    table = pl.DataFrame(rows).with_columns(float_columns.cast(pl.Float64).round(DECIMAL_COUNT))
    states = {assessment.state.metadata.model.name: assessment.state for assessment in ranked}
    fits = {name: Fit(state) for name, state in states.items()}
    interpretation = " ".join(_describe_ranking(rows, states) + _list_warnings(rows, rating_count))
    return Comparison(table, interpretation, fits, criterion, rating_count)


def _describe_ranking(rows: list[_Row], states: Mapping[str, FitState]) -> list[str]:
    """Return sentences on the best model, those tied with it, and the effects that they imply. `rows` are ranked."""
    best, *others = rows
    if not others:
        return [f"{best['model']} is the only model that was fitted."]
    second = others[0]
    margin = f"{-second['difference']:,.1f} (SE {second['difference_se']:,.1f})"
    sentences = [f"{best['model']} predicts these ratings best, {margin} ahead of {second['model']}."]

    tied_rows = [row for row in others if -row["difference"] <= _MIN_SIGNIFICANT_Z * row["difference_se"]]
    leading_rows = [best, *tied_rows]
    if tied_rows:
        simplest_name = min(leading_rows, key=lambda row: row.get("parameters") or math.inf)["model"]
        tied_names = _join_phrases([row["model"] for row in tied_rows])
        sentences.append(
            f"It does not differ significantly from {tied_names}; {simplest_name} is the simplest of these."
        )
    return sentences + _describe_effects([states[row["model"]] for row in leading_rows], list(states.values()))


def _describe_effects(leading_states: list[FitState], all_states: list[FitState]) -> list[str]:
    """Name each effect if every model without it is significantly worse, and the best model's estimates show it."""

    def is_required(names: tuple[str, ...]) -> bool:
        is_in_leading_models = all(_has_any_parameter(state, names) for state in leading_states)
        return is_in_leading_models and not all(_has_any_parameter(state, names) for state in all_states)

    effects = [
        description
        for description, names in (_RATER_EFFECTS | _OTHER_EFFECTS).items()
        if is_required(names) and _varies_between_elements(leading_states[0], names)
    ]
    sentences = [f"This suggests that {_join_phrases(effects)}."] if effects else []
    were_rater_effects_tested = any(_has_any_parameter(state, _RATER_EFFECT_PARAMETERS) for state in all_states)
    if were_rater_effects_tested and _RATER_EFFECTS.keys().isdisjoint(effects):
        if all(_has_any_parameter(state, _RATER_EFFECT_PARAMETERS) for state in leading_states):
            sentences.append("The comparison identifies no single rater effect other than severity.")
        else:
            sentences.append("Nothing here shows that the raters differ in more than severity.")
    return sentences


def _has_any_parameter(state: FitState, names: tuple[str, ...]) -> bool:
    return any(name in state.result.estimates or name in state.result.family_arrays for name in names)


def _varies_between_elements(state: FitState, names: tuple[str, ...]) -> bool:
    """Return whether the estimates vary by more than their standard errors explain, or True if there are none."""
    for name in set(names) & state.result.estimates.keys():
        estimate = state.result.estimates[name]
        with warnings.catch_warnings(action="ignore"):  # a threshold that only one element has yields NaN
            between_variance = np.nanmean(np.nanvar(estimate[..., 0], axis=0, ddof=1))
        return bool(between_variance > _MIN_VARIANCE_RATIO * np.nanmean(estimate[..., 1] ** 2))
    return True


def _list_warnings(rows: list[_Row], rating_count: int) -> list[str]:
    """Return sentences on the models whose Pareto k values are too high, and on those that did not converge."""
    sentences = []
    max_unreliable_count = _MAX_UNRELIABLE_PROPORTION * rating_count
    if unreliable_names := [row["model"] for row in rows if row.get("unreliable", 0) > max_unreliable_count]:
        sentences.append(
            f"For {_join_phrases(unreliable_names)}, over {_MAX_UNRELIABLE_PROPORTION:.0%} of the ratings are too "
            f"influential for this estimate to be reliable: check with {format_option('criterion', 'held-out')}."
        )
    if unconverged_names := [row["model"] for row in rows if not row["converged"]]:
        sentences.append(f"NOT CONVERGED: {_join_phrases(unconverged_names)}.")
    return sentences


def _join_phrases(phrases: list[str]) -> str:
    """Return "a", "a and b", or "a, b and c"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
