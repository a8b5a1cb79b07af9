"""Table 5 of Uto and Ueno (2018): each model's robustness to each rater bias, with `gmfrm` and `full` added."""

import contextlib
import io
from typing import Any

import numpy as np

import fastrater as fr
from bench.papers import published
from bench.papers.experiment import MCMC_OPTIONS, PAPER_MODELS, ExperimentRun, format_markdown_table, format_mean_and_se
from fastrater.simulation import Simulation
from fastrater.simulation.generator import contaminate_ratings
from fastrater.simulation.recovery import compute_recovery_errors

_CRITERIA = ("aic", "waic", "bic", "log_marginal")
_ADDITIONAL_MODELS = ("gmfrm", "full")
_ALL_MODELS = (*PAPER_MODELS, *_ADDITIONAL_MODELS)
_SORTED_RULE = "A-sorted"  # bias rule A, with the true thresholds in ascending order

# By model: the "raw" and the "equated" RMSE of the abilities and, for the paper's models, "ranks" by each criterion.
type _Replication = dict[str, dict[str, Any]]


def build_sections(run: ExperimentRun) -> dict[str, str]:
    """Return the Markdown of Table 5 and of its version with equated abilities, by section name."""
    rank_rows = []
    equated_rows = []
    for rule in (*published.TABLE_5, _SORTED_RULE):
        replications = run.run_replications(f"biases-{rule}", _run_replication, rule)
        rank_rows += _format_rank_rows(rule, replications)
        equated_rows.append(_format_equated_row(rule, replications))
    equated_headers = ["rule", *(f"`{model}`" for model in _ALL_MODELS), "`full` relative to the best other model"]
    return {
        "table-5": format_markdown_table(["rule", "model", "AIC", "WAIC", "BIC", "ML", "RMSE"], rank_rows),
        "table-5-equated": format_markdown_table(equated_headers, equated_rows),
    }


def _format_rank_rows(rule: str, replications: list[_Replication]) -> list[list[str]]:
    """Return a row for each of the paper's models, with "published / replicated" mean ranks and RMSE."""
    rows = []
    for model, (*published_ranks, published_rmse) in zip(PAPER_MODELS, published.TABLE_5[rule[0]], strict=True):
        ranks_by_criterion = np.array([replication[model]["ranks"] for replication in replications]).T
        rank_cells = [
            f"{published_rank:.1f} / {format_mean_and_se(ranks, 1)}"
            for published_rank, ranks in zip(published_ranks, ranks_by_criterion, strict=True)
        ]
        raw_rmses = [replication[model]["raw"] for replication in replications]
        rows.append([rule, f"`{model}`", *rank_cells, f"{published_rmse:.3f} / {format_mean_and_se(raw_rmses)}"])
    return rows


def _format_equated_row(rule: str, replications: list[_Replication]) -> list[str]:
    """Return each model's equated RMSE, and the percentage by which that of `full` exceeds the best other model's."""
    rmses_by_model = {
        model: np.array([replication[model]["equated"] for replication in replications]) for model in _ALL_MODELS
    }
    best_other_rmses = min((rmses for model, rmses in rmses_by_model.items() if model != "full"), key=np.mean)
    excess_percentages = 100 * (rmses_by_model["full"] - best_other_rmses) / best_other_rmses.mean()
    return [rule, *map(format_mean_and_se, rmses_by_model.values()), f"{format_mean_and_se(excess_percentages, 1)} %"]


def _run_replication(run: ExperimentRun, rule: str, index: int) -> _Replication:
    """Simulate `mfrm` ratings with the bias `rule`, fit every model, and return their errors and ranks."""
    seed = 1_000_000 * ord(rule[0]) + index
    simulation = fr.simulate("mfrm", persons=100, raters=5, items=5, bias=rule[0], convention="paper", seed=seed)
    if rule == _SORTED_RULE:
        simulation = _resimulate_with_sorted_thresholds(simulation, np.random.default_rng([seed, 1]))
    with contextlib.redirect_stderr(io.StringIO()):  # `compare` logs a message for each fit
        comparison = fr.compare(
            simulation, list(PAPER_MODELS), convention="paper", seed=seed, threads=run.threads, **MCMC_OPTIONS
        )
    fits = comparison.fits | {
        model: fr.fit(simulation, model, seed=seed, threads=run.threads, **MCMC_OPTIONS) for model in _ADDITIONAL_MODELS
    }

    replication: _Replication = {}
    for model, fit in fits.items():
        ability_errors = fit._state.result.estimates["person"][:, 0] - simulation.truth["person"]
        replication[model] = {
            "raw": np.sqrt(np.mean(ability_errors**2)),
            "equated": compute_recovery_errors(fit, simulation, same_model=False)["rmse"][0],
        }
    for row, model in enumerate(comparison["model"]):
        replication[model]["ranks"] = [comparison[criterion].rank(descending=True)[row] for criterion in _CRITERIA]
    return replication


def _resimulate_with_sorted_thresholds(simulation: Simulation, rng: np.random.Generator) -> Simulation:
    """Redraw the categories with the true thresholds sorted, by the Gumbel-max trick, and apply bias rule A."""
    ability, difficulty, severity = (simulation.truth[name][facet.codes] for name, facet in simulation.facets.items())
    step_logits = (ability - difficulty - severity)[:, None] - np.sort(simulation.truth["thresholds"])
    category_logits = np.pad(np.cumsum(step_logits, axis=1), [(0, 0), (1, 0)])
    categories = (category_logits + rng.gumbel(size=category_logits.shape)).argmax(axis=1)
    contaminated = contaminate_ratings(simulation.with_categories(categories), "A", rng)
    assert isinstance(contaminated, Simulation)
    return contaminated
