"""The public interface of a fitted model."""

from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Unpack

import numpy as np
import polars as pl

from fastrater.errors import InputError, format_option
from fastrater.fitting.state import FitState
from fastrater.model.specification import Model
from fastrater.ratings import Ratings, ReadOptions, check_read_keywords
from fastrater.ratings.reader import Source
from fastrater.ratings.text import OneOrMany, sanitize_name
from fastrater.results.prediction import (
    build_prediction_table,
    encode_with_fit_ids,
    predict_expected_scores,
    read_new_ratings,
    recommend_items,
)
from fastrater.results.summary import build_summary_rows, format_summary, format_summary_html
from fastrater.results.tables import drop_blank_ids, list_linking_ratings
from fastrater.statistics.averages import (
    build_fair_average_columns,
    compute_pass_probabilities,
    parse_cut_score,
    select_changed_decisions,
)
from fastrater.statistics.columns import ReportingUnits
from fastrater.statistics.interface import Statistics
from fastrater.storage.fit_file import FIT_FILE_NAME


class Fit:
    """A fitted model, as returned by `fastrater.fit`, `fastrater.resume` and `fastrater.load`.

    Print it for a summary. Check `converged` before using the estimates: a fit that did not converge raises no error.
    """

    def __init__(self, state: FitState) -> None:
        self._state = state

    @property
    def model(self) -> Model:
        """The model that was fitted, adapted to the facets of the data."""
        return self._state.metadata.model

    @property
    def converged(self) -> bool:
        """Whether the estimator met its convergence criterion."""
        return self._state.result.converged

    @property
    def log_likelihood(self) -> float | None:
        """The marginal log-likelihood for "em", or the joint one for "jmle". None for "mcmc" and the predictors."""
        return self._state.result.log_likelihood

    @property
    def sweeps(self) -> int:
        """The number of sweeps of all chains, including warm-up; for "em" and "jmle", the number of iterations."""
        return self._state.result.sweep_count

    @property
    def timings(self) -> dict[str, float]:
        """The elapsed seconds of each stage of the estimation."""
        return self._state.result.timings

    @property
    def tables(self) -> list[str]:
        """The names that `table` accepts."""
        return self._state.table_names

    @cached_property
    def statistics(self) -> Statistics:
        """The statistics of the residuals: separation, agreement, categories, unexpected ratings, bias and more."""
        return Statistics(self._state.residual_analysis)

    def table(self, name: str) -> pl.DataFrame:
        """Return a table of estimates, with the same contents as the CSV file of that name.

        Args:
            name: one of `tables`: a facet such as "person" or "rater", an interaction such as "item_x_rater",
                "thresholds" or "population".
        """
        return self._state.get_table(name)

    def decisions(self, cut: str | float) -> pl.DataFrame:
        """Return the persons whose fair average and observed average lie on different sides of a cut score.

        Args:
            cut: the average score that passes, as a number or a label of the scale.

        Returns:
            A row for each such person, most certain first, with both averages, `p_above_cut`, `raw_result` and
            `fair_result`.
        """
        state = self._state
        cut_score = parse_cut_score(cut, state.metadata.scale)
        persons = state.get_full_table("person").with_columns(
            compute_pass_probabilities(state.residual_analysis, cut_score)
        )
        return select_changed_decisions(persons, cut_score)

    def bridges(self) -> pl.DataFrame:
        """Return a few new ratings that would link the disconnected subsets, with a column of ids for each facet.

        The table is empty if the design is linked.
        """
        return pl.DataFrame(list_linking_ratings(self._state.metadata, self._state.result))

    def draws(self, name: str) -> np.ndarray:
        """Return the posterior draws of one quantity, as [chain, draw, ...]. Only a fit by "mcmc" has draws.

        Args:
            name: a quantity of fit.h5, such as "person", "rater", "item_slope", "thresholds" or "rater_sd".
                Measures are in logits, whatever `umean` and `uscale` were.
        """
        if self._state.draws is None:
            method = self._state.metadata.settings.method
            raise InputError(f"A fit by {method} has no draws. Fit it with {format_option('method', 'mcmc')}.")
        return self._state.draws.read_variable(name)

    def predict(self, new: Ratings | Source, **read_options: Unpack[ReadOptions]) -> np.ndarray:
        """Return the expected score of each row of `new`, on the fitted scale.

        Args:
            new: `Ratings`, or a path or data frame that `fastrater.read` accepts. It needs no score column.
                An id that the fit has not seen is predicted from its facet's population.
            **read_options: keywords of `fastrater.read`. By default the columns are those of the training data.
        """
        check_read_keywords(self.predict, read_options)
        metadata = self._state.metadata
        ratings = read_new_ratings(metadata, new, read_options, scored=False)
        return predict_expected_scores(metadata, self._state.distribution, encode_with_fit_ids(metadata, ratings))

    def predictions(self, new: Ratings | Source, **read_options: Unpack[ReadOptions]) -> pl.DataFrame:
        """Return the predictive distribution of each row of `new`.

        Args:
            new: `Ratings`, or a path or data frame that `fastrater.read` accepts. It needs no score column.
                An id that the fit has not seen is predicted from its facet's population.
            **read_options: keywords of `fastrater.read`. By default the columns are those of the training data.

        Returns:
            The columns `expected`, a probability `p_<score>` for each score, and `unseen`, which is true where an id
            had no rating in the fit.
        """
        check_read_keywords(self.predictions, read_options)
        metadata = self._state.metadata
        ratings = read_new_ratings(metadata, new, read_options, scored=False)
        return build_prediction_table(metadata, self._state.distribution, encode_with_fit_ids(metadata, ratings))

    def top(self, person: OneOrMany, n: int = 10, *, include_rated: bool = False) -> pl.DataFrame:
        """Return the items with the highest expected scores for a person.

        Args:
            person: one person's id, or several.
            n: the number of items per person.
            include_rated: also rank the items that the person has rated.

        Returns:
            The columns `person`, `rank`, `item`, `expected` and `unseen`. Without items, raters are ranked.
        """
        state = self._state
        excluded_ratings = None
        if not include_rated:
            if state.training_data is None:
                raise InputError(
                    "This fit does not store its ratings, so it cannot exclude rated items. "
                    f"Pass {format_option('include_rated', True)}."
                )
            excluded_ratings = state.training_data.store
        return recommend_items(state.metadata, state.distribution, excluded_ratings, person, n)

    def score(self, new: Ratings | Source, **read_options: Unpack[ReadOptions]) -> pl.DataFrame:
        """Measure the persons in new ratings, with all other parameters held at their estimates.

        A person's result does not depend on the other persons in `new`.

        Args:
            new: `Ratings`, or a path or data frame that `fastrater.read` accepts, with scores on the fitted scale.
            **read_options: keywords of `fastrater.read`. By default the columns, scale and missing codes are the fit's.

        Returns:
            A row for each person, with `id`, `n`, `measure`, `se`, `lower`, `upper`, `unseen`, `fair_average`,
            `fair_lower` and `fair_upper`.
        """
        check_read_keywords(self.score, read_options)
        state = self._state
        ratings = read_new_ratings(state.metadata, new, read_options, scored=True)
        persons_in_logits = state.predictive_model.score_persons(ratings)
        persons = ReportingUnits.from_settings(state.metadata.settings).convert_table("person", persons_in_logits)
        return drop_blank_ids(persons.with_columns(**build_fair_average_columns(state.residual_analysis, persons)))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as a fit.h5 file, which `fastrater.load` reads, and whose chains ArviZ reads.

        Args:
            path: the file to write. An existing file is replaced.
        """
        self._state.save(Path(path))

    def __repr__(self) -> str:
        return format_summary(build_summary_rows(self._state.residual_analysis, self.table))

    def _repr_html_(self) -> str:
        facet_tables = {
            name: self.table(name) for name in self._state.metadata.ids if sanitize_name(name) in self.tables
        }
        return format_summary_html(build_summary_rows(self._state.residual_analysis, self.table), facet_tables)

    def __reduce__(self) -> tuple[type[Fit], tuple[FitState]]:
        return Fit, (self._state,)


def get_fit_state(fit: Fit) -> FitState:
    """Return the internal state of a fit, for the other parts of this package."""
    return fit._state


def load(path: str | PathLike[str]) -> Fit:
    """Open a saved fit. The file holds only numbers and text, so loading it runs no code.

    Args:
        path: a fit.h5 file, or the output directory that holds one.

    Raises:
        InputError: if the file is missing or corrupt, has a newer format, or holds an unfinished run.
    """
    path = Path(path)
    return Fit(FitState.from_file(path / FIT_FILE_NAME if path.is_dir() else path))
