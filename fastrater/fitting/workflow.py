"""The public functions that run an estimation: `fit` starts a run, and `resume` finishes or extends one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from fastrater.cluster import use_cluster
from fastrater.errors import InputError, format_option
from fastrater.fitting.anchors import AnchorOption, collect_anchors
from fastrater.fitting.estimation import NewChainStorage, run_estimator
from fastrater.fitting.interface import Fit
from fastrater.fitting.options import choose_model_and_settings
from fastrater.fitting.output import NEXT_FIT_FILE_NAME, choose_chain_path, run_and_write_results
from fastrater.fitting.preparation import (
    build_anchored_model_data,
    build_model_data,
    compute_fingerprint,
    record_read_options,
)
from fastrater.fitting.state import FitState
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.settings import Settings
from fastrater.model.max_categories import MaxScoreOption
from fastrater.model.specification import Model
from fastrater.parallel import use_threads
from fastrater.progress import log_message
from fastrater.ratings import Ratings, ReadOptions, as_ratings, check_read_keywords
from fastrater.ratings.ratings import FitInput
from fastrater.ratings.reader import Source
from fastrater.ratings.text import OneOrMany, to_string_list
from fastrater.results.schema import decode_metadata, encode_metadata, is_finished
from fastrater.statistics.averages import add_cut_score
from fastrater.storage.chains import ChainFile, DrawReader, PosteriorAxes, read_checkpoint_states, rewrite_chain_file
from fastrater.storage.fit_file import FIT_FILE_NAME, open_fit_file, read_contents

if TYPE_CHECKING:
    from distributed import Client

    from fastrater.cluster.workers import Workers

type Scheduler = str | Client  # an alias is evaluated lazily, so `inspect.signature(fit)` works without Dask


def fit(
    ratings: Ratings | Source,
    model: str | Model | None = None,
    *,
    method: str | None = None,
    convention: str = "default",
    seed: int = 0,
    threads: int | None = None,
    scheduler: Scheduler | None = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int | None = None,
    flat_priors: bool = False,
    location: str | None = None,
    slope: str | None = None,
    thresholds: str | None = None,
    link: str | None = None,
    rank: int | None = None,
    item_top: MaxScoreOption = None,
    cut: str | float | None = None,
    anchors: AnchorOption = None,
    anchor_on: OneOrMany = (),
    umean: float | None = None,
    uscale: float | None = None,
    noncenter: str | None = None,
    unused: str | None = None,
    out: str | PathLike[str] | None = None,
    **read_options: Unpack[ReadOptions],
) -> Fit:
    """Fit a model to ratings.

    If `ratings` is a Facets specification file, its model, method, anchors and units replace the defaults below.

    Args:
        ratings: `Ratings`, or a path or data frame that `fastrater.read` accepts.
        model: a name from the catalogue, or a `Model`. By default "mfrm" if there are raters, otherwise "andrich".
        method: "mcmc" (posterior sampling), "em" (the marginal posterior mode) or "jmle" (joint maximum likelihood).
            By default "mcmc" up to 200,000 ratings, and "em" above that and for most predictors.
        convention: "default", or "paper" for the priors and constraints of the model's source.
        seed: the random seed. It determines the results, with any number of threads.
        threads: the maximum number of threads. By default, one per core.
        scheduler: a Dask client or its scheduler's address. The chains are distributed over its workers, or, for
            "em", the ratings of a Parquet file or directory.
        chains: the number of chains. By default 4, or 2 for the predictors.
        warmup: the number of warm-up sweeps per chain. By default 200, or 20 for the predictors.
        draws: the number of draws per chain. By default the chains run until they converge.
        flat_priors: use no priors, which gives marginal maximum likelihood. The method must be "em".
        location: replaces the model's location terms, as in "person - item - rater - item:rater".
        slope: replaces the model's slope terms, as in "item * rater", or "1" for one common slope.
        thresholds: replaces the facets that the thresholds vary by, as in "item + rater".
        link: replaces the model's link: "adjacent", "cumulative", "success" or "failure".
        rank: the maximum number of factors of a low-rank model. By default 32.
        item_top: the maximum score of each item with a shorter scale, as {item: score} or "item=score", or "none" if
            every item has the full scale. By default they are inferred from the ratings.
        cut: the cut score, which is the minimum average score that passes. It adds each person's probability of
            passing, and the table "decisions".
        anchors: values to hold fixed: an earlier `Fit` or its path, a table with the columns facet, id and measure,
            or {facet: {id: measure}}; or a list of these.
        anchor_on: use only the anchors of this facet, or of "thresholds"; or of a list of these.
        umean: measures are reported as umean + uscale * logits. Anchors from a table or a mapping are in these units.
            By default 0, or the value of the first fit in `anchors`.
        uscale: the number of reporting units per logit. By default 1, or the value of the first fit in `anchors`.
        noncenter: for "jmle", the facet that is not centred on 0. By default "person".
        unused: for "jmle", the treatment of a score that never occurs. "close", the default, removes it from the
            scale, as Facets does. "keep" retains it, as Winsteps does.
        out: a directory for fit.h5 and the tables. By default none is written, and the run cannot be resumed.
        **read_options: keywords of `fastrater.read`, such as the headers `person`, `item`, `rater` and `score`.

    Returns:
        The fitted model. Check its `converged` property: a fit that did not converge raises no error.

    Raises:
        InputError: if the ratings or options are invalid, or memory or disk space is insufficient.
    """
    check_read_keywords(fit, read_options)
    model_options = {"location": location, "slope": slope, "thresholds": thresholds, "link": link, "rank": rank}
    estimation_options = {
        "method": method,
        "convention": convention,
        "flat_priors": flat_priors,
        "seed": seed,
        "chains": chains,
        "warmup": warmup,
        "draws": draws,
        "item_top": item_top,
        "noncenter": noncenter,
        "unused": unused,
    }
    with use_threads(threads) as thread_count, use_cluster(scheduler, threads) as workers:
        recorded_options = record_read_options(ratings, read_options)
        fit_input: FitInput
        if workers:
            fit_input, model, settings = _prepare_cluster_fit(
                workers, ratings, read_options, model, model_options, estimation_options
            )
        else:
            fit_input = as_ratings(ratings, read_options)
            model, settings = choose_model_and_settings(fit_input, model, model_options, estimation_options)
        anchor_set = collect_anchors(anchors, to_string_list(anchor_on), umean, uscale, fit_input._fit_defaults)
        metadata, model_data = build_anchored_model_data(fit_input, model, settings, recorded_options, anchor_set)
        if cut is not None:
            metadata = add_cut_score(metadata, cut)
        del ratings, fit_input  # the rows in their input order take as much memory as the store
        output_directory = None if out is None else Path(out)

        def run_fit() -> FitState:
            chain_path = None if output_directory is None else choose_chain_path(output_directory)
            return run_estimator(metadata, model_data, thread_count, NewChainStorage(metadata, chain_path))

        if output_directory is None:
            return Fit(run_fit())
        return Fit(run_and_write_results(run_fit, metadata, output_directory))


def resume(
    path: str | PathLike[str],
    data: Ratings | Source | None = None,
    *,
    draws: int | None = None,
    threads: int | None = None,
    scheduler: Scheduler | None = None,
) -> Fit:
    """Finish an interrupted "mcmc" run, or extend a finished one. The results equal those of an uninterrupted run.

    Args:
        path: the run's output directory, or the fit.h5 in it. The results are written there.
        data: the run's ratings, which must be unchanged. By default they are read again from the original file.
        draws: extend the run to this number of draws per chain. Without it, a finished run is only loaded.
        threads: the maximum number of threads. By default, one per core.
        scheduler: a Dask client or its scheduler's address. The chains are distributed over its workers.

    Returns:
        The fitted model.

    Raises:
        InputError: if `path` holds no run that can be resumed, or the ratings have changed.
    """
    run_path = _find_run_file(Path(path))
    output_directory = run_path.parent
    with open_fit_file(run_path) as file:
        contents = read_contents(file)
        metadata = decode_metadata(contents)
        allocated_draw_count = len(file["posterior/draw"]) if "posterior" in file else None
    if is_finished(contents.record) and draws is None:
        log_message(f"That run has finished. To extend it, use the {format_option('draws')} option.")
        return Fit(replace(FitState.from_file(run_path), output_directory=output_directory))
    if allocated_draw_count is None:
        raise InputError(f"Only chains can be extended, and {run_path} was fitted by {metadata.settings.method}.")
    if draws is not None and draws < allocated_draw_count:
        raise InputError(
            f"The run has allocated {allocated_draw_count:,} draws per chain, "
            f"so {format_option('draws')} must be at least that, not {draws:,}."
        )

    settings = replace(metadata.settings, draw_count=draws or metadata.settings.draw_count)
    metadata = replace(metadata, settings=settings)
    chain_storage = _ResumedChainStorage(metadata, run_path, draws)
    with use_threads(threads) as thread_count, use_cluster(scheduler, threads):
        _, model_data = build_model_data(_read_original_ratings(metadata, data), metadata.model, settings)
        run_fit = partial(run_estimator, metadata, model_data, thread_count, chain_storage)
        return Fit(run_and_write_results(run_fit, metadata, output_directory))


def _prepare_cluster_fit(
    workers: Workers,
    source: Ratings | Source,
    read_options: Mapping[str, object],
    model: str | Model | None,
    model_options: Mapping[str, object],
    estimation_options: Mapping[str, object],
) -> tuple[FitInput, Model, Settings]:
    """Read the ratings, onto the workers if they are to be sharded, and choose the model and settings."""
    from fastrater.cluster.estimator import check_cluster_support, open_sharded_ratings

    sharded_ratings = open_sharded_ratings(workers, source, model, estimation_options, dict(read_options))
    ratings = as_ratings(source, read_options) if sharded_ratings is None else sharded_ratings
    model, settings = choose_model_and_settings(ratings, model, model_options, estimation_options)
    check_cluster_support(ratings, model, settings)
    return ratings, model, settings


class _ResumedChainStorage:
    """The existing chain file at `path`. To extend it to `extended_draw_count`, it is copied to fit.next.h5."""

    def __init__(self, metadata: FitMetadata, path: Path, extended_draw_count: int | None) -> None:
        self._metadata = metadata
        self._source_path = path
        self._extended_draw_count = extended_draw_count
        target_path = path if extended_draw_count is None else path.parent / NEXT_FIT_FILE_NAME
        self.draws = DrawReader(metadata.run_id, target_path)

    def open_file(self, axes: PosteriorAxes, draw_count: int, initial_states: np.ndarray, thin: int) -> ChainFile:
        """Reopen the file at its checkpoint. It keeps its stored axes, length and thinning."""
        _check_checkpoint_shape(self._source_path, initial_states.shape)
        contents = encode_metadata(self._metadata)
        if self._extended_draw_count is not None:
            rewrite_chain_file(self._source_path, self.draws.path, contents, self._extended_draw_count)
        return ChainFile(self.draws.path, contents)


def _find_run_file(path: Path) -> Path:
    """Return the file of the latest run in the output directory that `path` denotes."""
    if not path.exists() and path.name != FIT_FILE_NAME:
        raise InputError(f"There is no fit at {path}.")
    if not path.is_dir() and path.name not in (FIT_FILE_NAME, NEXT_FIT_FILE_NAME):
        raise InputError(
            f"Only the {FIT_FILE_NAME} of an output directory can be resumed. "
            f"Move {path} to a directory, under that name."
        )
    directory = path if path.is_dir() else path.parent
    next_path = directory / NEXT_FIT_FILE_NAME
    return next_path if next_path.exists() else directory / FIT_FILE_NAME


def _check_checkpoint_shape(path: Path, expected_shape: tuple[int, ...]) -> None:
    """Raise InputError unless the checkpoint has `expected_shape`. It has no checksum, and kernels check no bounds."""
    with open_fit_file(path) as file:
        shape = read_checkpoint_states(file).shape
    if shape != expected_shape:
        raise InputError(
            f"The checkpoint in {path} has shape {shape}, and the sampler needs {expected_shape}: the file is corrupt, "
            "or another version of fastrater wrote it. Fit the ratings again."
        )


def _read_original_ratings(metadata: FitMetadata, data: Ratings | Source | None) -> Ratings:
    """Read `data`, or else the run's recorded source, and raise InputError unless its fingerprint is the run's."""
    read_options = dict(metadata.read_options)
    recorded_source = read_options.pop("source", None)
    source = recorded_source if data is None else data
    if source is None:
        raise InputError(f"This run's ratings did not come from a file. Pass them again as {format_option('data')}.")
    ratings = source if isinstance(source, Ratings) else as_ratings(source, read_options)
    if compute_fingerprint(ratings) != metadata.fingerprint:
        raise InputError(f"The ratings in {ratings.account.source} have changed since the run began. Fit them again.")
    return ratings
