"""The second of two passes over a Parquet data set: each rating is encoded and sent to its person's shard."""

from dataclasses import dataclass

import numpy as np
from distributed import Future

from fastrater.cluster.dataset import ROWS_PER_PARTITION, DatasetScan, RowRange, ValueTables
from fastrater.cluster.remote import RemoteShards, ShardPlacement
from fastrater.cluster.serialization import RemoteValue
from fastrater.cluster.workers import Workers
from fastrater.errors import InputError
from fastrater.model.shards import ShardedStore
from fastrater.ratings import MISSING, Store
from fastrater.ratings.blocks import find_chunk_boundaries, select_code_dtype
from fastrater.ratings.ratings import format_blank_id_error, format_single_category_error
from fastrater.ratings.scores import Weights
from fastrater.ratings.store import WEIGHT_COLUMN

_MIN_SHARD_COUNT = 8
_WEIGHT_CODE_COUNT = 1 << 31  # a weight's code is its float32 bit pattern, which preserves the order of positive values

type Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class _ShufflePlan:
    """What a worker needs to encode and partition a row range."""

    column_indices: dict[str, int]
    headers: dict[str, str]
    code_tables: ValueTables
    blank_codes: dict[str, int]  # the code of the id "", for the facets that have it
    boundaries: list[int]  # shard s has the persons boundaries[s]:boundaries[s + 1]


def load_sharded_store(workers: Workers, scan: DatasetScan) -> ShardedStore:
    """Shuffle the scanned ratings into shards, complete the scan's row counts, and check that they can be fitted."""
    sizes = {name: len(ids) for name, ids in scan.ids.items()} | {"category": len(scan.scale)}
    store = ShardedStore.from_shards(_shuffle_into_shards(workers, scan, sizes), sizes)
    input_summary = scan.input_summary
    if zero_weight_count := input_summary.used - len(store):
        input_summary.left_out["weight 0"] = zero_weight_count
    input_summary.used = len(store)
    input_summary.copies = store.duplicate_count

    used_categories = np.flatnonzero(store.count_by_category("person").sum(axis=0))
    if len(used_categories) == 0:
        raise InputError(input_summary.format_no_scores_error())
    if len(used_categories) == 1:
        raise InputError(format_single_category_error(input_summary.source, scan.scale.labels[used_categories[0]]))
    return store


def _shuffle_into_shards(workers: Workers, scan: DatasetScan, sizes: dict[str, int]) -> RemoteShards[Store]:
    """Build a store for each shard on its worker. Each shard numbers its persons from 0."""
    sizes = dict(sizes)
    if WEIGHT_COLUMN in scan.column_indices:
        sizes[WEIGHT_COLUMN] = _WEIGHT_CODE_COUNT
    sizes["category"] = sizes.pop("category")  # a store's last column
    boundaries = _find_shard_boundaries(scan.rows_per_person)
    blank_codes = {name: code for name, ids in scan.ids.items() if (code := ids.index_of("")) is not None}
    plan = _ShufflePlan(scan.column_indices, scan.input_summary.columns, scan.code_tables, blank_codes, boundaries)
    remote_plan = workers.upload(plan)
    partitioned = [workers.submit(_partition_rows, row_range, remote_plan) for row_range in scan.row_ranges]

    placement = ShardPlacement.from_workers(workers, len(boundaries) - 1)
    person_counts = np.diff(boundaries).tolist()
    stores: dict[int, Future] = {}
    for address, shards in placement.assign_shards().items():
        selections = workers.submit_to(None, _select_partitions, [(future, tuple(shards)) for future in partitioned])
        tasks = [(sizes | {"person": person_counts[shard]}, shard, *selections) for shard in shards]
        stores.update(zip(shards, workers.submit_to(address, _build_shard_store, tasks), strict=True))
    return RemoteShards(placement, boundaries, [stores[shard] for shard in sorted(stores)])


def _find_shard_boundaries(rows_per_person: np.ndarray) -> list[int]:
    """Partition the persons into shards. The shard count is a power of two, and independent of the workers."""
    cumulative_counts = np.cumsum(rows_per_person)
    shard_count = max(1 << int((cumulative_counts[-1] - 1) // ROWS_PER_PARTITION).bit_length(), _MIN_SHARD_COUNT)
    return find_chunk_boundaries(cumulative_counts, shard_count, len(rows_per_person)).tolist()


def _partition_rows(row_range: RowRange, remote_plan: RemoteValue) -> list[Columns]:
    """Return the encoded rows of each shard, with its persons numbered from 0."""
    plan: _ShufflePlan = remote_plan.value
    columns = _encode_rows(row_range, plan)
    shard_count = len(plan.boundaries) - 1
    person_shards = np.repeat(np.arange(shard_count, dtype=select_code_dtype(shard_count)), np.diff(plan.boundaries))
    row_shards = person_shards[columns["person"]]
    shard_ends = np.cumsum(np.bincount(row_shards, minlength=shard_count))
    rows_by_shard = np.split(np.argsort(row_shards, kind="stable"), shard_ends[:-1])
    partitions = [{name: column[rows] for name, column in columns.items()} for rows in rows_by_shard]
    for partition, first_person in zip(partitions, plan.boundaries, strict=False):
        partition["person"] -= first_person
    return partitions


def _encode_rows(row_range: RowRange, plan: _ShufflePlan) -> Columns:
    """Read a row range as global codes, and validate its weights and ids. Rows of weight 0 become MISSING."""
    columns = {}
    for name, table in plan.code_tables.items():
        values, codes = row_range.read_column(plan.column_indices[name])
        matches = values.to_frame("value").join(table, on="value", how="left", nulls_equal=True, maintain_order="left")
        if matches["code"].has_nulls():
            raise InputError(f"{row_range.path} has changed since the fit began.")
        columns["category" if name == "score" else name] = matches["code"].to_numpy()[codes]
    if WEIGHT_COLUMN in plan.column_indices:
        weight_column = row_range.read_column(plan.column_indices[WEIGHT_COLUMN])
        weights = Weights.from_column(weight_column, columns["category"], row_range.format_location)
        columns[WEIGHT_COLUMN] = weights.values.view(np.uint32)[weights.codes]
        columns["category"][(weights.values == 0)[weights.codes]] = MISSING
    for name, blank_code in plan.blank_codes.items():
        is_invalid = (columns[name] == blank_code) & (columns["category"] != MISSING)
        if is_invalid.any():
            location = row_range.format_location(int(is_invalid.argmax()))
            raise InputError(format_blank_id_error(plan.headers[name], location))
    return columns


def _select_partitions(partitions: list[Columns], shards: tuple[int, ...]) -> dict[int, Columns]:
    """Return one worker's partitions of a row range. One task per range and shard would overload the scheduler."""
    return {shard: partitions[shard] for shard in shards}


def _build_shard_store(sizes: dict[str, int], shard: int, *selections: dict[int, Columns]) -> RemoteValue:
    columns = {name: np.concatenate([partitions[shard][name] for partitions in selections]) for name in sizes}
    store = Store.build(columns, sizes)
    return RemoteValue(store, store.data.nbytes)
