"""`compare`: select the models and the criterion, fit and assess each model, and rank them."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Unpack

from fastrater.cluster import use_cluster
from fastrater.comparison.candidates import ModelSelection, select_candidates
from fastrater.comparison.criteria import Assessment, assess_held_out_predictions, assess_posterior
from fastrater.comparison.cross_validation import (
    MAX_FOLD_COUNT,
    FitKeywords,
    check_unweighted,
    cross_validate,
    split_into_folds,
)
from fastrater.comparison.ranking import CRITERIA, Comparison, rank_models
from fastrater.errors import InputError, check_choice, format_option
from fastrater.families.registry import get_family
from fastrater.fitting.estimation import NewChainStorage, run_estimator
from fastrater.fitting.options import choose_model_and_settings
from fastrater.fitting.preparation import build_model_data
from fastrater.fitting.workflow import Scheduler
from fastrater.inference.settings import Settings
from fastrater.model.max_categories import MaxScoreOption
from fastrater.model.specification import Model
from fastrater.parallel import distribute_tasks, map_with_thread_budget, use_single_threaded_blas, use_threads
from fastrater.progress import log_message
from fastrater.ratings import Ratings, ReadOptions, as_ratings, check_read_keywords
from fastrater.ratings.reader import Source
from fastrater.storage.tables import write_table

COMPARISON_FILE_NAME = "comparison.csv"

_DEFAULT_FOLD_COUNT = 10
_TARGET_RATINGS_PER_FOLD = 1_000_000  # larger data get more than the default number of folds
_MAX_RATINGS_FOR_ALL_FOLDS = 50_000  # above this, a single fold is precise enough
_MAX_RATINGS_FOR_EVEN_THREAD_SPLIT = 5_000
_MAX_RATINGS_FOR_POSTERIOR_CRITERIA = 1_000_000


def compare(
    ratings: Ratings | Source,
    models: ModelSelection = None,
    *,
    criterion: str | None = None,
    method: str | None = None,
    rank: int | None = None,
    item_top: MaxScoreOption = None,
    convention: str = "default",
    seed: int = 0,
    threads: int | None = None,
    scheduler: Scheduler | None = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    out: str | PathLike[str] | None = None,
    **read_options: Unpack[ReadOptions],
) -> Comparison:
    """Fit several models to the same ratings, and rank them by their expected log predictive density.

    Args:
        ratings: `Ratings`, or any source that `read` accepts. They must have no weights.
        models: comma-separated names, a `Model`, or a list of names and `Model`s. By default, the catalog's models
            that apply to the ratings' facets.
        criterion: "loo" (PSIS-LOO), "waic" or "held-out" (cross-validation). The default is "loo", or "waic" with the
            paper's convention. It is "held-out" if a model is a predictor, if `method` is "em", or if there are over
            50,000 ratings and no `method`.
        method: "mcmc" or "em". "loo" and "waic" require "mcmc"; "held-out" uses "em" by default.
        rank: the maximum number of factors of the low-rank models.
        item_top: the highest score of each item with a shorter scale, as in `fit`. By default it is inferred.
        convention: "default", or "paper" for Uto and Ueno's priors and their AIC, BIC and marginal likelihood.
        seed: the seed of the folds and of the fits.
        threads: the number of threads. By default, all available cores.
        scheduler: a Dask client or its scheduler's address. The models and folds are distributed over its workers.
        chains: the number of MCMC chains per fit.
        warmup: the number of warm-up iterations (sweeps) per chain.
        draws: the number of iterations per chain after warm-up. By default, chains run until they converge.
        out: a directory in which to write comparison.csv. Only an earlier comparison's file is overwritten.
        **read_options: the keywords of `read`.

    Returns:
        The table of criteria, its interpretation, and each model's fit.

    Raises:
        InputError: if the ratings or the options are invalid, or `out` cannot be written.
    """
    check_read_keywords(compare, read_options)
    with use_threads(threads) as thread_count:
        ratings = as_ratings(ratings, read_options)
        candidates = select_candidates(ratings, models, convention, rank)
        check_unweighted(ratings)
        criterion = _choose_criterion(criterion, method, convention, len(ratings.store), candidates)
        keywords: FitKeywords = {
            "method": method or ("em" if criterion == "held-out" else "mcmc"),
            "convention": convention,
            "seed": seed,
            "item_top": item_top,
            "chains": chains,
            "warmup": warmup,
            "draws": draws,
        }
        # This also validates the options, before anything is written.
        configurations = [choose_model_and_settings(ratings, model, {}, keywords) for model in candidates]
        if out is not None:
            _prepare_output_directory(Path(out))

    with use_cluster(scheduler, threads):
        if criterion == "held-out":
            with use_threads(threads):
                assessments = _assess_by_cross_validation(ratings, candidates, keywords)
        else:
            assessments = _assess_by_mcmc(ratings, configurations, criterion, thread_count)

    comparison = rank_models(assessments, criterion)
    if out is not None:
        write_table(comparison.table, Path(out) / COMPARISON_FILE_NAME)
    return comparison


def _choose_criterion(
    criterion: str | None, method: str | None, convention: str, rating_count: int, models: list[Model]
) -> str:
    """Return the requested or the default criterion, or raise InputError if it cannot be computed."""
    check_choice("method", method or "em", ("mcmc", "em"))
    predictor_names = [model.name for model in models if get_family(model).build_pointwise_likelihood is None]
    if criterion is None:
        if predictor_names or method == "em" or (rating_count > _MAX_RATINGS_FOR_ALL_FOLDS and method is None):
            return "held-out"
        criterion = "waic" if convention == "paper" else "loo"
    check_choice("criterion", criterion, CRITERIA)
    if criterion == "held-out":
        return criterion

    if predictor_names:
        requirement = f"a likelihood at each draw, which {predictor_names[0]} lacks"
    elif rating_count > _MAX_RATINGS_FOR_POSTERIOR_CRITERIA:
        requirement = f"at most {_MAX_RATINGS_FOR_POSTERIOR_CRITERIA:,} ratings"
    elif method == "em":
        requirement = format_option("method", "mcmc")
    else:
        return criterion
    raise InputError(
        f"{format_option('criterion', criterion)} needs {requirement}. Use {format_option('criterion', 'held-out')}."
    )


def _assess_by_cross_validation(ratings: Ratings, models: list[Model], keywords: FitKeywords) -> list[Assessment]:
    rating_count = len(ratings.store)
    fold_count = min(max(_DEFAULT_FOLD_COUNT, rating_count // _TARGET_RATINGS_PER_FOLD), rating_count, MAX_FOLD_COUNT)
    evaluated_fold_count = fold_count if rating_count <= _MAX_RATINGS_FOR_ALL_FOLDS else 1
    splits = split_into_folds(ratings, fold_count, keywords["seed"], evaluated_fold_count)
    candidates = {model.name: keywords | {"model": model} for model in models}
    predictions_by_name = cross_validate(splits, candidates, return_fits=True)
    return [assess_held_out_predictions(predictions) for predictions in predictions_by_name.values()]


def _assess_by_mcmc(
    ratings: Ratings, configurations: list[tuple[Model, Settings]], criterion: str, thread_count: int
) -> list[Assessment]:
    """Fit the models concurrently. Their chains run serial kernels, so they do not use Numba's thread pool."""
    fit_inputs = [build_model_data(ratings, model, settings) for model, settings in configurations]

    def fit_and_assess(index: int) -> Assessment:
        metadata, model_data = fit_inputs[index]
        state = run_estimator(metadata, model_data, 1, NewChainStorage(metadata))
        assessment = assess_posterior(state, model_data, criterion)
        log_message(f"Fitted {metadata.model.name}: {state.result.convergence_message}")
        return assessment

    if len(ratings.store) <= _MAX_RATINGS_FOR_EVEN_THREAD_SPLIT:
        # Much of a small fit is serial, so running more models at once leaves fewer threads idle.
        threads_per_model = max(thread_count // len(configurations), 1)
    else:
        threads_per_model = configurations[0][1].chain_count
    map_locally = partial(map_with_thread_budget, threads=thread_count, threads_per_task=threads_per_model)

    costs = [(bool(metadata.model.family), len(metadata.layout.terms)) for metadata, _ in fit_inputs]
    indices = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)  # the slowest model starts first
    with use_single_threaded_blas():
        assessments = distribute_tasks(fit_and_assess, map_locally)(indices)
        return [assessment for _, assessment in sorted(zip(indices, assessments, strict=True))]


def _prepare_output_directory(output_directory: Path) -> None:
    """Create the directory, and raise InputError if it holds a comparison.csv that `compare` did not write."""
    path = output_directory / COMPARISON_FILE_NAME
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            return
        with path.open("rb") as file:
            header = file.readline()
    except OSError as error:
        raise InputError(f"Cannot write to the directory {output_directory}: {error.strerror}.") from error
    if not header.startswith(b"model,elpd,"):
        raise InputError(f"{path} is not from an earlier comparison. Pass another directory as {format_option('out')}.")
