"""Tables 1 to 3 of Uto and Ueno (2018): each model's parameter count, and its parameter recovery errors."""

from collections.abc import Mapping

import numpy as np

import fastrater as fr
from bench.papers import published
from bench.papers.experiment import (
    MCMC_OPTIONS,
    PAPER_MODELS,
    ExperimentRun,
    compute_mean_and_se,
    format_markdown_table,
    format_mean_and_se,
)
from fastrater.comparison.criteria import count_parameters
from fastrater.fitting.options import choose_model
from fastrater.fitting.preparation import build_model_data
from fastrater.inference.settings import Settings

_CONSTRAINT_TOLERANCE = 1e-5  # a smaller error belongs to a parameter that a constraint fixes

# The mean absolute error and the mean squared error, for the parameter groups "abilities" and "others".
type _RecoveryErrors = dict[str, list[float]]


def build_sections(run: ExperimentRun) -> dict[str, str]:
    """Return the Markdown of Tables 1 to 3, by section name."""
    replications = {
        (model, setting): run.run_replications(f"accuracy-{model}-{setting}", _run_replication, model, setting)
        for model in PAPER_MODELS
        for setting in published.SETTINGS
    }
    return {
        "table-1": _format_parameter_counts(),
        "table-2": _format_recovery_table(replications, "others", published.TABLE_2),
        "table-3": _format_recovery_table(replications, "abilities", published.TABLE_3),
    }


def _format_parameter_counts() -> str:
    """Return Table 1, which counts the abilities, and the ideal categories of `hrm`, as parameters."""
    person_count = 100
    item_count = 5
    rater_count = 10
    category_count = 5
    ratings = fr.simulate(persons=person_count, items=item_count, raters=rater_count)
    rows = []
    for model, (formula, evaluate_formula) in published.TABLE_1.items():
        model_data = build_model_data(ratings, choose_model(model, ratings), Settings("mcmc", "paper"), {})[1]
        ideal_category_count = person_count * item_count if model == "hrm" else 0
        parameter_count = count_parameters(model_data) + person_count + ideal_category_count
        published_count = evaluate_formula(item_count, person_count, rater_count, category_count)
        rows.append([f"`{model}`", formula, published_count, parameter_count])
    return format_markdown_table(["model", "the paper's formula", "its value", "free parameters here"], rows)


def _run_replication(run: ExperimentRun, model: str, setting: str, index: int) -> _RecoveryErrors:
    """Simulate ratings from `model`, fit it, and return the errors of its estimates."""
    person_count, rater_count, item_count = published.SETTINGS[setting]
    seed = 1_000_000 * ord(setting) + index
    simulation = fr.simulate(
        model, persons=person_count, raters=rater_count, items=item_count, convention="paper", seed=seed
    )
    fit = fr.fit(simulation, model, convention="paper", seed=seed, threads=run.threads, **MCMC_OPTIONS)

    posterior_means = {name: estimate[..., 0] for name, estimate in fit._state.result.estimates.items()}
    estimates = _convert_to_paper_parameters(fit.model, posterior_means)
    true_values = _convert_to_paper_parameters(fit.model, simulation.truth)
    errors_by_term = {name: (estimate - true_values[name]).ravel() for name, estimate in estimates.items()}
    ability_errors = errors_by_term.pop("person")
    other_errors = np.concatenate(list(errors_by_term.values()))
    errors_by_group = {
        "abilities": ability_errors,
        "others": other_errors[np.abs(other_errors) > _CONSTRAINT_TOLERANCE],
    }
    return {group: [np.abs(errors).mean(), np.mean(errors**2)] for group, errors in errors_by_group.items()}


def _convert_to_paper_parameters(model: fr.Model, parameters: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Add the mean back to the thresholds of each facet without a location term, as the paper does not centre them."""
    converted = dict(parameters)
    for (facet,) in set(model.threshold_terms) - set(model.location_signs):
        converted[f"{facet}_thresholds"] = converted[f"{facet}_thresholds"] + converted.pop(facet)[:, None]
    return converted


def _format_recovery_table(
    replications: Mapping[tuple[str, str], list[_RecoveryErrors]],
    group: str,
    published_errors: Mapping[str, tuple[float, ...]],
) -> str:
    """Return a table that compares the published errors of a parameter group with the replicated MAE and RMSE.

    z is the replicated MAE minus the published value, over the standard error of that difference, assuming that both
    have the same variance per replication. The RMSE's standard error is by the delta method.
    """
    rows = []
    for model in PAPER_MODELS:
        for setting, published_error in zip(published.SETTINGS, published_errors[model], strict=True):
            absolute_errors, squared_errors = np.array([errors[group] for errors in replications[model, setting]]).T
            mae, mae_se = compute_mean_and_se(absolute_errors)
            mse, mse_se = compute_mean_and_se(squared_errors)
            z = (mae - published_error) / (mae_se * np.sqrt(1 + len(absolute_errors) / published.REPLICATION_COUNT))
            rmse = mse**0.5
            mae_cell = format_mean_and_se(absolute_errors)
            rmse_cell = f"{rmse:.3f} ± {mse_se / (2 * rmse):.3f}"
            rows.append([f"`{model}`", setting, f"{published_error:.3f}", mae_cell, f"{z:+.1f}", rmse_cell])
    return format_markdown_table(["model", "setting", "published", "replicated MAE", "z", "replicated RMSE"], rows)
