"""`evaluate`: the accuracy of models on held-out ratings."""

from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
import polars as pl

from fastrater.cluster import use_cluster
from fastrater.comparison.candidates import ModelSelection, select_candidates
from fastrater.comparison.cross_validation import (
    MAX_FOLD_COUNT,
    FitKeywords,
    HeldOutPredictions,
    Split,
    check_unweighted,
    cross_validate,
    split_by_count,
    split_into_folds,
)
from fastrater.errors import InputError, check_count, format_option
from fastrater.fitting.options import choose_model
from fastrater.fitting.workflow import Scheduler
from fastrater.inference.settings import MAX_SEED
from fastrater.model.max_categories import MaxScoreOption
from fastrater.model.specification import Model
from fastrater.parallel import use_threads
from fastrater.ratings import MISSING, Ratings, ReadOptions, as_ratings, check_read_keywords, read
from fastrater.ratings.reader import Source
from fastrater.results.scoring import map_categories_to_scale
from fastrater.statistics.columns import DECIMAL_COUNT

_DEFAULT_HELD_OUT_PROPORTION = 0.1
_TRAINING_ONLY_READ_OPTIONS = ("probe", "scale")


def evaluate(
    ratings: Ratings | Source,
    models: ModelSelection = "rasch-svd",
    *,
    share: float | None = None,
    folds: int | None = None,
    test: Ratings | Source | None = None,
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
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Measure how well each model predicts held-out ratings, alongside the mean score and a baseline model.

    The baseline is `mfrm` if there are raters, and otherwise `andrich`. It is always fitted by "em" with the default
    convention. Pass at most one of `share`, `folds`, `test` and `probe`.

    Args:
        ratings: `Ratings`, or any source that `read` accepts. They must have no weights.
        models: comma-separated names, a `Model`, or a list of names and `Model`s.
        share: the proportion of the ratings to hold out at random. By default 0.1, unless they were read with `probe`.
        folds: the number of random folds, each of which is held out in turn.
        test: separate ratings to predict, so that none is held out. They are read with the same keywords.
        method: the estimation method, as in `fit`. By default, each model's default method.
        rank: the maximum number of factors of the low-rank models.
        item_top: the highest score of each item with a shorter scale, as in `fit`. By default it is inferred.
        convention: "default", or "paper" for the priors and constraints of each model's source.
        seed: the seed of the split and of the fits.
        threads: the number of threads. By default, all available cores.
        scheduler: a Dask client or its scheduler's address. The models and folds are distributed over its workers.
        chains: the number of MCMC chains per fit.
        warmup: the number of warm-up iterations (sweeps) per chain.
        draws: the number of iterations per chain after warm-up. By default, chains run until they converge.
        **read_options: the keywords of `read`.

    Returns:
        A row each for the mean score, the baseline and the models. The columns are `model`, `n` (the number of
        predicted ratings), `rmse`, `mae`, `log_loss`, `gain` (the baseline's RMSE minus the model's), `gain_se` (its
        paired standard error) and `converged`.

    Raises:
        InputError: if the ratings or the options are invalid.
    """
    check_read_keywords(evaluate, read_options)
    check_count("seed", seed, 0, MAX_SEED)
    keywords: FitKeywords = {
        "method": method,
        "convention": convention,
        "seed": seed,
        "item_top": item_top,
        "chains": chains,
        "warmup": warmup,
        "draws": draws,
    }
    with use_threads(threads), use_cluster(scheduler, threads):
        ratings = as_ratings(ratings, read_options)
        check_unweighted(ratings)
        candidates = _build_candidates(ratings, select_candidates(ratings, models, convention, rank), keywords)
        if test is not None and not isinstance(test, Ratings):
            test_options: dict[str, Any] = {
                name: value for name, value in read_options.items() if name not in _TRAINING_ONLY_READ_OPTIONS
            }
            test = read(test, scale=ratings.scale, **test_options)
        splits = _build_splits(ratings, share, folds, test, seed)
        return _build_accuracy_table(cross_validate(splits, candidates))


def _build_candidates(ratings: Ratings, models: list[Model], keywords: FitKeywords) -> dict[str, FitKeywords | None]:
    """Return the keywords of `fit` by row name: first the mean score, then the baseline, then the other models."""
    baseline = choose_model(None, ratings)
    candidates: dict[str, FitKeywords | None] = {
        "mean": None,
        baseline.name: {"model": baseline, "method": "em", "item_top": keywords["item_top"]},
    }
    has_baseline_settings = keywords["method"] in (None, "em") and keywords["convention"] == "default"
    for model in models:
        if model != baseline or not has_baseline_settings:
            name = f"{model.name} (as asked)" if model.name in candidates else model.name
            candidates[name] = keywords | {"model": model}
    return candidates


def _build_splits(
    ratings: Ratings, proportion: float | None, fold_count: int | None, test: Ratings | None, seed: int
) -> Iterable[Split]:
    """Return the splits that the options of `evaluate` select."""
    split_options = {"share": proportion, "folds": fold_count, "test": test, "probe": ratings.probe}
    passed_options = [format_option(name) for name, value in split_options.items() if value is not None]
    if len(passed_options) > 1:
        raise InputError(f"The options {' and '.join(passed_options)} each select the held-out ratings. Pass only one.")

    rating_count = len(ratings.store)
    held_out = ratings.probe if test is None else test
    if held_out is not None:
        if held_out._weights is not None:  # avoids building the store of unweighted ratings
            check_unweighted(held_out)
        assert ratings.scale is not None
        categories = map_categories_to_scale(ratings.scale, held_out)
        return [Split(ratings, held_out.with_categories(categories, ratings.scale).subset(categories != MISSING))]

    if fold_count is not None:
        check_count("folds", fold_count, 2, min(rating_count, MAX_FOLD_COUNT))
        return split_into_folds(ratings, fold_count, seed)

    if proportion is None:
        proportion = _DEFAULT_HELD_OUT_PROPORTION
    if not 0 < proportion < 1 or not 0 < round(proportion * rating_count) < rating_count:
        raise InputError(
            f"{format_option('share', proportion)} must hold out some of the {rating_count:,} ratings, but not all."
        )
    return split_by_count(ratings, round(proportion * rating_count), seed)


def _build_accuracy_table(predictions_by_name: dict[str, HeldOutPredictions]) -> pl.DataFrame:
    _, baseline, *_ = predictions_by_name.values()
    rows = []
    for name, predictions in predictions_by_name.items():
        # The mean of these is the difference of the RMSEs, since a - b = (a^2 - b^2) / (a + b).
        gains = (baseline.errors**2 - predictions.errors**2) / (baseline.rmse + predictions.rmse)
        rows.append(
            {
                "model": name,
                "n": len(gains),
                "rmse": predictions.rmse,
                "mae": np.abs(predictions.errors).mean(),
                "log_loss": predictions.log_loss,
                "gain": gains.mean(),
                "gain_se": gains.std() / np.sqrt(len(gains)),
                "converged": predictions.converged,
            }
        )
    return pl.DataFrame(rows).with_columns(pl.selectors.float().round(DECIMAL_COUNT))
