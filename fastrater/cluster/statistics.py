"""The per-element sums for averages and fit statistics. Each shard computes them from a fit of its own persons."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastrater.cluster.model_data import drop_person_elements
from fastrater.families.registry import build_residual_analysis
from fastrater.inference.metadata import FitMetadata, TrainingData
from fastrater.inference.result import EstimationResult
from fastrater.model.data import ModelData
from fastrater.model.shards import PersonRows, get_shards, wrap_person_rows
from fastrater.statistics.element_fit import get_sums_array_name
from fastrater_kernels.statistics import RESIDUAL_SUM_NAMES

# The family arrays that the ratings' locations depend on:
_PERSON_ARRAYS = ("person_factors", "person_offset")
_SHARED_ARRAYS = ("item_factors", "item_offset", "shape")


class _ShardEstimates(NamedTuple):
    """A shard's model data, with the estimates and family arrays of its persons."""

    model_data: ModelData
    measures: dict[str, np.ndarray]
    family_arrays: dict[str, np.ndarray]


def compute_sharded_sums(
    metadata: FitMetadata, model_data: ModelData, result: EstimationResult
) -> dict[str, np.ndarray]:
    """Return each facet's sums [element, statistic], under the key that a saved fit stores them with."""
    measures = {name: estimate[..., :1] for name, estimate in result.estimates.items()}
    nested_blocks = {
        term.name: block for term, block in metadata.layout.block_by_term.items() if block.is_nested_in_persons
    }
    person_measures = {
        name: wrap_person_rows(model_data, block, measures.pop(name)) for name, block in nested_blocks.items()
    }
    person_arrays = {
        name: PersonRows(result.family_arrays[name]) for name in _PERSON_ARRAYS if name in result.family_arrays
    }
    shards = get_shards(model_data).map(_ShardEstimates, person_measures, person_arrays)

    shared_arrays = {name: result.family_arrays[name] for name in _SHARED_ARRAYS if name in result.family_arrays}
    empty_ids = {name: ids.clear() for name, ids in metadata.ids.items()}
    shared_metadata = replace(metadata, ids=empty_ids, layout=drop_person_elements(metadata.layout))
    person_sums, sums = shards.map_reduce(
        _sum_shard_statistics, shared_metadata, EstimationResult(measures, family_arrays=shared_arrays)
    )
    return {get_sums_array_name(facet): table for facet, table in (sums | {"person": person_sums.rows}).items()}


def _sum_shard_statistics(
    shard: _ShardEstimates, metadata: FitMetadata, shared_result: EstimationResult
) -> tuple[PersonRows, dict[str, np.ndarray]]:
    result = EstimationResult(
        shared_result.estimates | shard.measures, family_arrays=shared_result.family_arrays | shard.family_arrays
    )
    shard_metadata = replace(metadata, layout=shard.model_data.layout)
    analysis = build_residual_analysis(shard_metadata, result, TrainingData(shard.model_data.store))
    sums = {
        facet: np.column_stack([columns[name] for name in RESIDUAL_SUM_NAMES])
        for facet, columns in analysis.residual_sums.items()
    }
    return PersonRows(sums.pop("person")), sums
