"""The judge-pair experiment (Uto and Ueno 2018, table 9): how much abilities change with fewer raters."""

from collections.abc import Iterable
from functools import partial
from typing import Unpack

import numpy as np
import polars as pl

from fastrater.cluster import use_cluster
from fastrater.comparison.candidates import ModelSelection, select_candidates
from fastrater.comparison.cross_validation import sort_in_store_order
from fastrater.errors import InputError, check_count, format_option
from fastrater.fitting.interface import Fit, get_fit_state
from fastrater.fitting.workflow import Scheduler, fit
from fastrater.model.data import factorize_cells
from fastrater.model.max_categories import MaxScoreOption
from fastrater.parallel import distribute_tasks, use_threads
from fastrater.progress import log_message
from fastrater.ratings import Ratings, ReadOptions, as_ratings, check_read_keywords
from fastrater.ratings.reader import Source
from fastrater.simulation.generator import rank_within_groups
from fastrater.simulation.recovery import MAX_REPLICATIONS, compute_error_metrics, summarize_replications
from fastrater.statistics.columns import DECIMAL_COUNT

_MAX_PANEL_SIZE = 10**6


def judge_pairs(
    ratings: Ratings | Source,
    models: ModelSelection = None,
    *,
    panel: int = 2,
    replications: int = 30,
    method: str = "em",
    item_top: MaxScoreOption = None,
    convention: str = "default",
    seed: int = 0,
    threads: int | None = None,
    scheduler: Scheduler | None = None,
    **read_options: Unpack[ReadOptions],
) -> pl.DataFrame:
    """Measure how much the persons' measures change when each performance has only `panel` of its raters.

    Each model is fitted to all the ratings. Each replication then keeps `panel` random raters per performance (a
    person's work on one item), and measures the persons again with all other parameters fixed.

    Args:
        ratings: `Ratings`, or a file or data frame that `read` accepts. It must have raters.
        models: the models to compare, as in `compare`. The default is the models that suit the data.
        panel: the number of raters to keep per performance.
        replications: the number of random selections of raters, at least 2.
        method: the estimation method, "em" or "mcmc".
        item_top: each item's highest score, as in `fit`.
        convention: "default", or "paper" for the priors and constraints of each model's source.
        seed: the random seed of the fits and of the selections.
        threads: the number of threads. The default is one per available core.
        scheduler: a Dask client, or its scheduler's address. The models are then fitted on its workers.
        **read_options: the keywords of `read`, such as `rater` and `scale`.

    Returns:
        One row per model, with the most stable first. `mae` and `rmse` summarise the change in logits, and have Monte
        Carlo standard errors `mae_se` and `rmse_se`. `sd` is the SD of the absolute change. `relative_rmse` is in SDs
        of that model's abilities, so it is comparable between models.

    Raises:
        InputError: if the ratings have no raters, or no performance has more than `panel` raters.
    """
    check_read_keywords(judge_pairs, read_options)
    check_count("panel", panel, 1, _MAX_PANEL_SIZE)
    check_count("replications", replications, 2, MAX_REPLICATIONS)
    with use_threads(threads), use_cluster(scheduler, threads):
        ratings = as_ratings(ratings, read_options)
        _PanelSampler(ratings, panel)  # validates the design before any model is fitted
        candidates = select_candidates(ratings, models, convention)
        fit_model = partial(fit, ratings, method=method, item_top=item_top, convention=convention, seed=seed)
        fits = distribute_tasks(fit_model)(candidates)
        return evaluate_reduced_panels(fits, ratings, panel, replications, seed)


def evaluate_reduced_panels(
    fits: Iterable[Fit], ratings: Ratings, panel_size: int, replication_count: int, seed: int
) -> pl.DataFrame:
    """Return the table of `judge_pairs` for existing `fits` of `ratings`. All fits score the same subsamples."""
    sampler = _PanelSampler(ratings, panel_size)
    rng = np.random.default_rng(seed)
    fits = list(fits)
    for model_fit in fits:
        if not model_fit.converged:
            convergence_message = get_fit_state(model_fit).result.convergence_message
            log_message(f"{model_fit.model.name} did not converge: {convergence_message}")
    has_ratings = ratings.store.count_ratings("person") > 0

    def compute_measures(sample: Ratings) -> dict[str, np.ndarray]:
        tables = {
            model_fit.model.name: get_fit_state(model_fit).predictive_model.score_persons(sample) for model_fit in fits
        }
        return {model_name: table["measure"].to_numpy()[has_ratings] for model_name, table in tables.items()}

    full_measures = compute_measures(sampler.ratings)
    rows = [
        {"model": model_name, **compute_error_metrics(measures - full_measures[model_name])}
        for _ in range(replication_count)
        for model_name, measures in compute_measures(sampler.sample_ratings(rng)).items()
    ]
    table = summarize_replications(pl.DataFrame(rows).drop("bias"), "model")
    ability_sds = {model_name: measures.std() for model_name, measures in full_measures.items()}
    table = table.with_columns(
        sd=(pl.col("rmse") ** 2 - pl.col("mae") ** 2).sqrt().round(DECIMAL_COUNT),
        relative_rmse=(pl.col("rmse") / pl.col("model").replace_strict(ability_sds)).round(DECIMAL_COUNT),
    )
    return table.sort("relative_rmse", maintain_order=True)


class _PanelSampler:
    """A sampler that reduces ratings to at most `panel_size` raters per performance.

    An assignment is a (performance, rater) pair. Its ratings, such as one per criterion, are kept or dropped together.
    """

    def __init__(self, ratings: Ratings, panel_size: int) -> None:
        if "rater" not in ratings.facets:
            raise InputError(
                "The judge-pair experiment subsamples raters, but these ratings have none. "
                f"Name their column with the {format_option('rater')} option."
            )
        self.ratings = sort_in_store_order(ratings)
        self._panel_size = panel_size
        store = ratings.store
        facets = [facet for facet in ("person", "item", "rater") if facet in store.columns]
        assignment_keys, self._assignment_indices = factorize_cells(  # [assignment], [rating]
            [store.columns[facet] for facet in facets], [store.sizes[facet] for facet in facets]
        )
        performance_keys = assignment_keys // store.sizes["rater"]
        _, self._performance_indices = np.unique(performance_keys, return_inverse=True)  # [assignment]
        max_rater_count = np.bincount(self._performance_indices).max()
        if max_rater_count <= panel_size:
            raise InputError(
                f"No performance has more than {max_rater_count} of the raters, "
                f"so {format_option('panel', panel_size)} would drop nothing."
            )

    def sample_ratings(self, rng: np.random.Generator) -> Ratings:
        """Return the ratings of a random panel for each performance."""
        is_assignment_selected = rank_within_groups(self._performance_indices, rng) < self._panel_size
        return self.ratings.subset(is_assignment_selected[self._assignment_indices])
