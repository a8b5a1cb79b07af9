"""MCMC against NumPyro: sampling efficiency and agreement, both by ArviZ on the same identified parameters."""

from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bench import datasets
from bench.adapters.protocol import AdapterResult
from bench.processes import run_adapter
from bench.tables import ResultTable

PAPER_MODELS = ("mfrm", "patz1999", "ueno2008", "uto2016", "hrm")
PARAMETER_NAMES = (
    *("person", "item", "rater", "item_x_rater", "thresholds", "item_thresholds", "rater_thresholds"),
    *("item_slope", "rater_slope", "rater_spread", "person_sd", "item_sd", "rater_sd"),
)
NUTS_SETTINGS = {"warmup": 300, "draws": 1000}
FALSE_POSITIVE_RATE = 0.001  # the probability that two correct samplers are reported to disagree
MIN_FREE_PARAMETER_SD = 1e-5  # a parameter with a smaller posterior SD is fixed by a constraint


class SamplerRuns(NamedTuple):
    """The draws and wall times of both samplers on one posterior."""

    fastrater_draws: np.ndarray  # [chain, draw, parameter]
    numpyro_draws: np.ndarray  # [chain, draw, parameter]
    fastrater_seconds: float
    numpyro_seconds: float
    numpyro_sampling_seconds: float  # excluding compilation


def measure_mcmc(table: ResultTable, quick: bool) -> None:
    """Compare speed and posteriors for the default `mfrm`."""
    for size, min_speedup in (("S", 10), ("M", 50)):
        runs = run_samplers(datasets.prepare_simulated(size, quick), model="mfrm")
        compare_efficiency(table, size, runs, min_speedup)
        compare_posteriors(table, size, runs)


def measure_rater_models(table: ResultTable, quick: bool) -> None:
    """Compare Uto and Ueno's five models, with the paper's priors and constraints in both programs."""
    # Size, target speedup, and fastrater's draw count where running to convergence would take minutes.
    cases = (("S", 5, None), ("M", 20, 1000))
    for model in PAPER_MODELS:
        with table.record_errors(f"`{model}`"):
            for size, min_speedup, draw_count in cases[:1] if quick else cases:
                data_path = datasets.prepare_simulated(size, quick)
                runs = run_samplers(data_path, draw_count, model=model, convention="paper")
                compare_efficiency(table, f"`{model}`, {size}", runs, min_speedup)
            runs = run_samplers(datasets.prepare_essays(), model=model, convention="paper")
            compare_posteriors(table, f"`{model}`, essays", runs)


def run_samplers(data_path: Path, draw_count: int | None = None, **model_options: str) -> SamplerRuns:
    """Run both samplers, and keep the free parameters. fastrater runs to convergence if `draw_count` is None."""
    result = run_adapter("fastrater", data_path, task="sample", draws=draw_count, **model_options)
    numpyro = run_adapter("numpyro", data_path, **model_options, **NUTS_SETTINGS)
    names = [name for name in PARAMETER_NAMES if name in numpyro]
    if missing_names := sorted(set(names) - set(result)):
        raise RuntimeError(f"fit.h5 has no draws of {', '.join(missing_names)}; the result has {', '.join(result)}")
    fastrater_draws = _concatenate_draws(result, names)
    numpyro_draws = _concatenate_draws(numpyro, names)
    is_free = numpyro_draws.std(axis=(0, 1)) > MIN_FREE_PARAMETER_SD
    return SamplerRuns(
        fastrater_draws[..., is_free],
        numpyro_draws[..., is_free],
        result["seconds"],
        numpyro["seconds"],
        numpyro["sampling_seconds"],
    )


def compare_efficiency(table: ResultTable, prefix: str, runs: SamplerRuns, min_speedup: float) -> None:
    """Add the minimum bulk ESS per second, against NumPyro with and without its compilation time."""
    ess_rate = _compute_diagnostic("ess", "bulk", runs.fastrater_draws).min() / runs.fastrater_seconds
    numpyro_ess = _compute_diagnostic("ess", "bulk", runs.numpyro_draws).min()
    label = f"{prefix}: minimum ESS per second"
    table.add_ratio(label, ess_rate, "NumPyro", numpyro_ess / runs.numpyro_seconds, minimum=min_speedup)
    table.add_ratio(label, ess_rate, "NumPyro, excluding compilation", numpyro_ess / runs.numpyro_sampling_seconds)


def compare_posteriors(table: ResultTable, prefix: str, runs: SamplerRuns) -> None:
    """Add the largest difference in posterior means, and in SDs, in units of its Monte Carlo standard error.

    These z-scores are standard normal if both samplers are correct. The target is the two-sided Bonferroni critical
    value at FALSE_POSITIVE_RATE.
    """
    for statistic_name, estimate_statistic in (("means", _estimate_means), ("SDs", _estimate_sds)):
        estimate, mcse = estimate_statistic(runs.fastrater_draws)
        numpyro_estimate, numpyro_mcse = estimate_statistic(runs.numpyro_draws)
        z_scores = (estimate - numpyro_estimate) / np.hypot(mcse, numpyro_mcse)
        critical_value = NormalDist().inv_cdf(1 - FALSE_POSITIVE_RATE / (2 * z_scores.size))
        rms = np.sqrt(np.mean(z_scores**2))
        label = f"{prefix}: maximum absolute z of {z_scores.size:,} {statistic_name} against NumPyro's (RMS {rms:.2f})"
        table.add_value(label, np.abs(z_scores).max(), maximum=round(critical_value, 1))


def _concatenate_draws(result: AdapterResult, names: list[str]) -> np.ndarray:
    """Return the named draws as one array [chain, draw, parameter]."""
    blocks = [result[name].reshape(*result[name].shape[:2], -1) for name in names]
    return np.concatenate(blocks, axis=2, dtype=float)


def _estimate_means(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each parameter's posterior mean and its Monte Carlo standard error."""
    return draws.mean(axis=(0, 1)), _compute_diagnostic("mcse", "mean", draws)


def _estimate_sds(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each parameter's posterior SD and its Monte Carlo standard error, by the delta method.

    ArviZ 0.23's `mcse(method="sd")` fails with Numba and NumPy 2.4.
    """
    variance, variance_mcse = _estimate_means((draws - draws.mean(axis=(0, 1))) ** 2)
    sd = np.sqrt(variance)
    return sd, variance_mcse / (2 * sd)


def _compute_diagnostic(function_name: str, method: str, draws: np.ndarray) -> np.ndarray:
    """Apply an ArviZ function to each parameter of `draws` [chain, draw, parameter]."""
    import arviz  # slow to import, and the other jobs do not need it

    diagnostic = getattr(arviz, function_name)
    draws_by_parameter = np.ascontiguousarray(np.moveaxis(draws, 2, 0))
    return np.array([diagnostic(chains, method=method) for chains in draws_by_parameter]).ravel()
