"""Cross-validation: split the ratings, fit each model to the training data, and predict the held-out ratings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastrater.errors import InputError, format_option
from fastrater.fitting.interface import get_fit_state
from fastrater.fitting.state import FitState
from fastrater.fitting.workflow import fit
from fastrater.parallel import distribute_tasks
from fastrater.ratings import Ratings
from fastrater.ratings.encoding import Facet
from fastrater.results.prediction import encode_with_fit_ids

MAX_FOLD_COUNT = 255  # fold indices are uint8
_MIN_PROBABILITY = 1e-9
_PSEUDOCOUNT = 0.5  # added to each category's frequency

type FitKeywords = dict[str, Any]  # the keyword arguments of `fit`


@dataclass(frozen=True)
class Split:
    """A partition of the ratings into training data and held-out ratings."""

    training: Ratings
    held_out: Ratings  # on the same scale, with no missing score
    is_last: bool = True  # only the fit to the last split is returned


@dataclass(frozen=True)
class HeldOutPredictions:
    """One model's prediction errors and log predictive densities."""

    errors: np.ndarray  # [rating]: the expected score minus the observed score
    log_densities: np.ndarray  # [rating]: the log probability of the observed score
    converged: bool = True
    state: FitState | None = None  # the fit to the last split, if requested

    @classmethod
    def concatenate(cls, parts: list[HeldOutPredictions]) -> HeldOutPredictions:
        """Join the predictions of consecutive splits."""
        errors, log_densities = np.concatenate([(part.errors, part.log_densities) for part in parts], axis=1)
        return cls(errors, log_densities, all(part.converged for part in parts), parts[-1].state)

    @property
    def log_loss(self) -> float:
        """The mean negative log probability of the observed scores."""
        return -self.log_densities.mean()

    @property
    def rmse(self) -> float:
        """The root mean squared error of the expected scores."""
        return np.sqrt(np.mean(self.errors**2))


def cross_validate(
    splits: Iterable[Split], candidates: Mapping[str, FitKeywords | None], return_fits: bool = False
) -> dict[str, HeldOutPredictions]:
    """Return each candidate's predictions over all the splits.

    Args:
        candidates: the keywords of `fit`, by name. None predicts from the frequencies of the scores alone.
        return_fits: whether to include each candidate's fit to the last split.
    """
    tasks = ((split, keywords) for split in splits for keywords in candidates.values())
    parts = list(distribute_tasks(partial(_fit_and_predict, return_fits))(tasks))
    return {
        name: HeldOutPredictions.concatenate(parts[index :: len(candidates)]) for index, name in enumerate(candidates)
    }


def split_into_folds(
    ratings: Ratings, fold_count: int, seed: int, evaluated_fold_count: int | None = None
) -> Iterator[Split]:
    """Hold out each of `fold_count` random folds in turn, or only the first `evaluated_fold_count`."""
    fold_indices = np.resize(np.arange(fold_count, dtype=np.uint8), len(ratings.store))
    return _iterate_random_splits(ratings, fold_indices, evaluated_fold_count or fold_count, seed)


def split_by_count(ratings: Ratings, held_out_count: int, seed: int) -> Iterator[Split]:
    """Hold out `held_out_count` random ratings, once."""
    fold_indices = np.arange(2, dtype=np.uint8).repeat([held_out_count, len(ratings.store) - held_out_count])
    return _iterate_random_splits(ratings, fold_indices, 1, seed)


def check_unweighted(ratings: Ratings) -> None:
    """Raise InputError if the ratings have weights."""
    if ratings.store.weights is not None:
        raise InputError(
            "Ratings are held out one at a time, but a weighted row represents several. "
            f"Omit the {format_option('weight')} option."
        )


def sort_in_store_order(ratings: Ratings) -> Ratings:
    """Return the scored ratings in the store's order, which is independent of the order of the input's rows."""
    check_unweighted(ratings)
    columns = ratings.store.columns
    facets = {name: Facet(facet.ids, columns[name]) for name, facet in ratings.facets.items()}
    return Ratings(facets, columns["category"], ratings.scale, ratings.account)


def _iterate_random_splits(
    ratings: Ratings, fold_indices: np.ndarray, evaluated_fold_count: int, seed: int
) -> Iterator[Split]:
    """Shuffle `fold_indices` [rating in the store's order] in place, and yield a split for each evaluated fold."""
    sorted_ratings = sort_in_store_order(ratings)
    np.random.default_rng(seed).shuffle(fold_indices)
    for fold in range(evaluated_fold_count):
        yield Split(
            sorted_ratings.subset(fold_indices != fold),
            sorted_ratings.subset(fold_indices == fold),
            is_last=fold == evaluated_fold_count - 1,
        )


def _fit_and_predict(return_fit: bool, task: tuple[Split, FitKeywords | None]) -> HeldOutPredictions:
    split, keywords = task
    training = split.training
    observed_categories = split.held_out.categories
    assert training.scale is not None and observed_categories is not None
    scores = np.array(training.scale.scores)
    if keywords is None:
        return _predict_from_frequencies(training, scores, observed_categories)

    state = get_fit_state(fit(training, **keywords))
    codes = encode_with_fit_ids(state.metadata, split.held_out)
    errors = np.empty(len(observed_categories))
    observed_probabilities = np.empty(len(observed_categories))
    for rows, probabilities in state.distribution.iterate_probabilities(codes):
        errors[rows] = np.einsum("k,kn->n", scores, probabilities) - scores[observed_categories[rows]]
        observed_probabilities[rows] = np.take_along_axis(probabilities, observed_categories[None, rows], axis=0)[0]
    log_densities = np.log(np.maximum(observed_probabilities, _MIN_PROBABILITY))
    returned_state = state if return_fit and split.is_last else None
    return HeldOutPredictions(errors, log_densities, state.result.converged, returned_state)


def _predict_from_frequencies(
    training: Ratings, scores: np.ndarray, observed_categories: np.ndarray
) -> HeldOutPredictions:
    """Predict the training data's mean score, and its smoothed category proportions, for every rating."""
    counts = training.store.count_by_category(next(reversed(training.facets))).sum(axis=0)
    mean_score = scores @ counts / counts.sum()
    proportions = (counts + _PSEUDOCOUNT) / (counts + _PSEUDOCOUNT).sum()
    return HeldOutPredictions((mean_score - scores)[observed_categories], np.log(proportions)[observed_categories])
