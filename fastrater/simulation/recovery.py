"""Parameter recovery: the errors of fits to simulated ratings, averaged over replications."""

from typing import TypedDict, Unpack

import numpy as np
import polars as pl

from fastrater.cluster import use_cluster
from fastrater.errors import check_count
from fastrater.fitting.interface import Fit, get_fit_state
from fastrater.fitting.workflow import Scheduler, fit
from fastrater.inference.settings import MAX_SEED
from fastrater.model.specification import Model
from fastrater.parallel import distribute_tasks
from fastrater.progress import log_message, show_progress
from fastrater.simulation.generator import Simulation, simulate
from fastrater.statistics.columns import DECIMAL_COUNT

MAX_REPLICATIONS = 10**6
_ERROR_METRICS = ("bias", "mae", "rmse", "coverage")
_MAX_FIXED_STANDARD_ERROR = 1e-6  # an estimate with a smaller standard error is fixed by a constraint


class DesignOptions(TypedDict, total=False):
    """The keywords that `recover` passes on to `simulate`, which documents them."""

    persons: int
    items: int
    raters: int | None
    categories: int | None
    design: str
    panel: int | None
    items_each: int | None
    bias: str | None
    person_sd: float
    rank: int | None


def recover(
    model: str | Model = "mfrm",
    *,
    fitted: str | Model | None = None,
    replications: int = 30,
    method: str = "em",
    convention: str = "default",
    seed: int = 0,
    threads: int | None = None,
    scheduler: Scheduler | None = None,
    **options: Unpack[DesignOptions],
) -> pl.DataFrame:
    """Simulate and fit a design repeatedly, and return the errors of the estimates.

    Args:
        model: the generating model: a model's name (see `fastrater models`), or a `Model`.
        fitted: the model to fit, if it differs from `model`. Only "person_equated" is then reported.
        replications: the number of simulated data sets, at least 2.
        method: the estimation method, "em" or "mcmc".
        convention: "default", or "paper" for the priors and constraints of the model's source.
        seed: the random seed, from which each replication's seed is drawn.
        threads: the number of threads. The default is one per available core.
        scheduler: a Dask client, or its scheduler's address. The replications then run on its workers.
        **options: the other keywords of `simulate`, such as `persons`, `raters` and `design`.

    Returns:
        One row per quantity, with its `bias`, `mae`, `rmse` and the `coverage` of its 95% intervals. Each has a Monte
        Carlo standard error, such as `bias_se`. The quantity "person_equated" is the abilities after a linear
        transformation to the true mean and SD. Fits that did not converge are included.
    """
    check_count("replications", replications, 2, MAX_REPLICATIONS)
    check_count("seed", seed, 0, MAX_SEED)

    def run_replication(replication_seed: int) -> tuple[pl.DataFrame, bool]:
        simulation = simulate(model, convention=convention, seed=replication_seed, **options)
        model_fit = fit(
            simulation, fitted or model, method=method, convention=convention, seed=replication_seed, threads=threads
        )
        errors = compute_recovery_errors(model_fit, simulation, same_model=fitted in (None, model))
        return errors, model_fit.converged

    replication_seeds = np.random.default_rng(seed).integers(2**62, size=replications).tolist()
    tables = []
    unconverged_count = 0
    with use_cluster(scheduler, threads), show_progress("Replicating", replications) as update_progress:
        for table, converged in distribute_tasks(run_replication)(replication_seeds):
            tables.append(table)
            unconverged_count += not converged
            update_progress(len(tables))
    if unconverged_count:
        log_message(f"{unconverged_count} of the {replications} fits did not converge. The results include them.")
    return summarize_replications(pl.concat(tables), "quantity")


def compute_recovery_errors(model_fit: Fit, simulation: Simulation, same_model: bool = True) -> pl.DataFrame:
    """Return one replication's error metrics, by quantity. Values that a constraint fixes are omitted.

    Args:
        same_model: whether `model_fit` is a fit of the generating model. If not, the only row is "person_equated".
    """
    estimates = get_fit_state(model_fit).result.estimates  # name -> [..., column of ESTIMATE_COLUMNS]
    rows = []
    for name, true_values in simulation.truth.items():
        # The shapes differ if the highest scores were unused, so that the fit inferred a shorter scale.
        if not same_model or name not in estimates or estimates[name].shape[:-1] != true_values.shape:
            continue
        is_free = estimates[name][..., 1] > _MAX_FIXED_STANDARD_ERROR
        if is_free.any():
            measures, _, lower, upper = estimates[name][is_free].T[:4]
            free_values = true_values[is_free]
            coverage = np.mean((lower <= free_values) & (free_values <= upper))
            rows.append(_build_error_row(name, measures - free_values, coverage))

    abilities = estimates["person"][:, 0]
    true_abilities = simulation.truth["person"]
    equated = (abilities - abilities.mean()) * true_abilities.std() / (abilities.std() or 1) + true_abilities.mean()
    rows.append(_build_error_row("person_equated", equated - true_abilities, None))
    return pl.DataFrame(rows, schema_overrides={"coverage": pl.Float64})


def summarize_replications(replications: pl.DataFrame, group_column: str) -> pl.DataFrame:
    """Return each metric's mean over replications and its standard error, for each value of `group_column`.

    The RMSE is the root of the mean MSE. By the delta method, its standard error is SE(MSE) / (2 RMSE).
    """
    aggregations = [pl.len().alias("replications")]
    for metric in _ERROR_METRICS:
        if metric not in replications.columns:
            continue
        mean = pl.col(metric).mean()
        standard_error = pl.col(metric).std() / pl.len().sqrt()
        if metric == "rmse":  # the column is squared below
            mean = mean.sqrt()
            standard_error = standard_error / (2 * mean)
        aggregations += [
            mean.round(DECIMAL_COUNT),
            standard_error.fill_nan(0).round(DECIMAL_COUNT).alias(f"{metric}_se"),
        ]
    return replications.with_columns(pl.col("rmse") ** 2).group_by(group_column, maintain_order=True).agg(aggregations)


def compute_error_metrics(errors: np.ndarray) -> dict[str, float]:
    """Return the mean, the mean absolute value and the root mean square of `errors`, in float64."""
    errors = errors.astype(float)
    return {"bias": errors.mean(), "mae": np.abs(errors).mean(), "rmse": np.sqrt(np.mean(errors**2))}


def _build_error_row(quantity: str, errors: np.ndarray, coverage: float | None) -> dict[str, object]:
    return {"quantity": quantity, "n": len(errors), **compute_error_metrics(errors), "coverage": coverage}
