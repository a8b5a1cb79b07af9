"""Sharded estimation: a fit by "em" whose ratings remain on the workers."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastrater.cluster.dataset import DatasetScan, list_row_ranges, scan_dataset
from fastrater.cluster.marginal_likelihood import ShardedMarginalLikelihood
from fastrater.cluster.shuffle import load_sharded_store
from fastrater.cluster.statistics import compute_sharded_sums
from fastrater.cluster.workers import Workers
from fastrater.errors import InputError, format_option
from fastrater.families.registry import get_family
from fastrater.families.standard import STANDARD_FAMILY
from fastrater.inference.metadata import FitMetadata
from fastrater.inference.protocols import Estimator, RunContext
from fastrater.inference.result import EstimationResult
from fastrater.inference.settings import METHODS, Settings
from fastrater.model.catalog import get_named_model
from fastrater.model.data import ModelData
from fastrater.model.shards import ShardedStore
from fastrater.model.specification import Model
from fastrater.ratings import InputSummary, Scale
from fastrater.ratings.encoding import Facet
from fastrater.ratings.ratings import FitInput


@dataclass(frozen=True, eq=False, repr=False)
class ShardedRatings:
    """The `FitInput` of a Parquet data set. The facets have ids and no codes: the rows are on the workers."""

    workers: Workers
    scan: DatasetScan
    facets: Mapping[str, Facet]
    scale: Scale | None
    account: InputSummary
    _fit_defaults: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def store(self) -> ShardedStore:
        """The ratings, sharded by person. The first access runs the shuffle."""
        return load_sharded_store(self.workers, self.scan)


def open_sharded_ratings(
    workers: Workers,
    source: Any,
    model: str | Model | None,
    options: Mapping[str, Any],
    read_options: Mapping[str, Any],
) -> ShardedRatings | None:
    """Scan `source` if it is Parquet and the method supports sharding. Otherwise return None, to read it locally."""
    family = get_family(model if isinstance(model, Model) else get_named_model(model)) if model else STANDARD_FAMILY

    def is_sharded(rating_count: float) -> bool:
        method = family.choose_method(options["method"], options["flat_priors"], rating_count)
        return rating_count > 0 and method in METHODS and METHODS[method].can_shard

    row_ranges = list_row_ranges(source) if is_sharded(math.inf) else []  # opens the source only if its size matters
    if not is_sharded(sum(row_range.row_count for row_range in row_ranges)):
        return None
    scan = scan_dataset(workers, os.fspath(source), row_ranges, dict(read_options))
    facets = {name: Facet(ids, np.zeros(0, np.uint8)) for name, ids in scan.ids.items()}
    return ShardedRatings(workers, scan, facets, scan.scale, scan.input_summary)


def check_cluster_support(ratings: FitInput, model: Model, settings: Settings) -> None:
    """Raise InputError if the fit cannot run on a cluster. This does not start the shuffle."""
    if not isinstance(ratings, ShardedRatings):
        if not settings.traits.has_draws:
            raise InputError(
                f"The {format_option('scheduler')} option supports mcmc, or em on a Parquet file or directory. "
                f"This fit uses {settings.method} on {ratings.account.source}."
            )
        return
    if not settings.traits.can_shard:
        raise InputError(
            f"Choose how to use the cluster: {format_option('method', 'em')} for shards, "
            f"or {format_option('method', 'mcmc')} for chains."
        )
    if not get_family(model).supports_sharding:
        raise InputError(f"{model.name} cannot be sharded. Omit the {format_option('scheduler')} option.")


@dataclass(frozen=True)
class ShardedEstimator(Estimator):
    """A family's "em" estimator, run on ratings that stay on the workers."""

    estimator: Estimator

    def estimate(self, metadata: FitMetadata, model_data: ModelData, context: RunContext) -> EstimationResult:
        """Estimate the parameters, and add the residual sums that the tables need in the absence of the ratings."""
        sharded_context = replace(context, build_marginal_likelihood=ShardedMarginalLikelihood)
        result = self.estimator.estimate(metadata, model_data, sharded_context)
        result.family_arrays |= compute_sharded_sums(metadata, model_data, result)
        return result
