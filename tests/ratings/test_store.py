"""The store, and the `Ratings` that it is built from."""

import dataclasses
import json

import numpy as np
import pytest

from fastrater.errors import InputError
from fastrater.parallel import use_threads
from fastrater.ratings import MISSING, Ratings
from fastrater.ratings.blocks import ROWS_PER_BLOCK, find_chunk_boundaries

DESIGNS = {
    "small": (2_500, {"person": 100, "item": 5, "rater": 5}),
    "256 persons": (5_000, {"person": 256, "item": 3}),
    "persons only": (50, {"person": 7}),
    "several buckets": (2 * ROWS_PER_BLOCK + 11, {"person": 70_000, "item": 300}),
    "few persons with many rows": (ROWS_PER_BLOCK + 1, {"person": 3, "item": 300, "rater": 4}),
    "keys over 32 bits": (20_000, dict.fromkeys(["person", "item", "rater"], 3_000)),
    "keys over 64 bits": (3_000, {"person": 3} | dict.fromkeys("abcdefgh", 500)),
}


def generate_columns(row_count, sizes):
    rng = np.random.default_rng(0)
    columns = {name: 3 * rng.integers(size, size=row_count) for name, size in sizes.items()}
    columns["score"] = rng.choice([-9, 1, 2, 3, 4, 5], size=row_count)
    return {name: np.append(column, column[:20]) for name, column in columns.items()}  # with some duplicate rows


@pytest.mark.parametrize("design", DESIGNS)
def test_store_matches_lexsort(design):
    columns = generate_columns(*DESIGNS[design])
    ratings = Ratings.from_arrays(**columns, missing=-9)
    store = ratings.store

    is_scored = columns["score"] != -9
    expected = [np.unique(columns[name], return_inverse=True)[1] for name in ratings.facets] + [columns["score"] - 1]
    expected = np.array(expected)[:, is_scored]
    expected = expected[:, np.lexsort(expected[::-1])]
    assert np.array_equal(list(store.columns.values()), expected)
    person_count = len(ratings.facets["person"].ids)
    assert np.array_equal(store.offsets, np.searchsorted(expected[0], np.arange(person_count + 1)))
    assert ratings.account.copies == (np.diff(expected) == 0).all(axis=0).sum() > 0
    for codes, (name, facet) in zip(expected, ratings.facets.items(), strict=False):
        counts = np.zeros((len(facet.ids), 5), int)
        np.add.at(counts, (codes, expected[-1]), 1)
        assert np.array_equal(store.count_by_category(name), counts)
        assert np.array_equal(store.count_ratings(name), counts.sum(axis=1))


@pytest.mark.parametrize("design", ["small", "several buckets"])
def test_store_is_independent_of_row_order_and_thread_count(design):
    columns = generate_columns(*DESIGNS[design])
    order = np.random.default_rng(1).permutation(len(columns["person"]))
    first = Ratings.from_arrays(**columns, missing=-9).store
    with use_threads(1):
        second = Ratings.from_arrays(**{name: column[order] for name, column in columns.items()}, missing=-9).store
        assert first.compute_fingerprint() == second.compute_fingerprint()
    assert np.array_equal(first.data, second.data)


@pytest.mark.parametrize("design", ["several buckets", "few persons with many rows"])
@pytest.mark.parametrize("is_rotated", [False, True])
def test_presorted_rows_give_same_store(design, is_rotated):
    columns = generate_columns(*DESIGNS[design])
    columns["score"] = columns["score"].clip(1)
    order = np.argsort(columns["person"], kind="stable")
    if is_rotated:  # the only out-of-order pair is at a block boundary
        order = np.roll(order, ROWS_PER_BLOCK)
    first = Ratings.from_arrays(**columns).store
    second = Ratings.from_arrays(**{name: column[order] for name, column in columns.items()}).store
    assert np.array_equal(first.data, second.data)
    assert np.array_equal(first.offsets, second.offsets)
    assert first.duplicate_count == second.duplicate_count


def test_fingerprint_changes_with_one_score():
    first = Ratings.from_arrays(person=[1, 2, 3], score=[0, 1, 0]).store
    second = Ratings.from_arrays(person=[1, 2, 3], score=[0, 1, 1]).store
    assert first.compute_fingerprint() != second.compute_fingerprint()


def test_columns_are_narrow_aligned_and_padded():
    store = Ratings.from_arrays(**generate_columns(1_000, {"person": 300, "item": 5}), missing=-9).store
    pair = store.columns["person"].astype(np.uint32) * 5 + store.columns["item"]
    extended = store.with_columns({"pair": pair, "item": store.columns["item"] // 2})

    assert [column.dtype for column in extended.columns.values()] == [np.uint16, np.uint8, np.uint8, np.uint32]
    assert np.array_equal(extended.columns["pair"], pair)
    assert np.array_equal(extended.count_ratings("pair"), np.bincount(pair))
    assert (store.columns["item"].max(), extended.columns["item"].max()) == (4, 2)
    for name, column in extended.columns.items():
        start = extended.byte_offsets[name]
        assert column.ctypes.data == extended.data.ctypes.data + start
        assert column.ctypes.data % 64 == 0
        assert extended.data[start + column.nbytes :].view(column.dtype)[:64].tolist() == [0] * 64


def test_person_without_scores_keeps_id_and_row():
    ratings = Ratings.from_arrays(person=["a", "b", "c"], score=[0, None, 1])
    assert ratings.categories.tolist() == [0, MISSING, 1]
    assert ratings.store.count_ratings("person").tolist() == [1, 0, 1]
    account = json.loads(json.dumps(dataclasses.asdict(ratings.account)))
    assert (account["read"], account["used"], account["left_out"]) == (3, 2, {"no score": 1})


@pytest.mark.parametrize("rows", [np.array([0, 2]), np.array([True, False, True, False])])
def test_subset_keeps_ids_and_scale(rows):
    subset = Ratings.from_arrays(person=list("abcd"), score=[1, 2, 3, 4]).subset(rows)
    assert subset.frame().rows() == [("a", 1), ("c", 3)]
    assert subset.scale.scores == (1, 2, 3, 4)
    assert subset.store.count_ratings("person").tolist() == [1, 0, 1, 0]


def test_with_categories_replaces_and_validates_scores():
    ratings = Ratings.from_arrays(person=list("abc"), scale="low,high")
    assert ratings.with_categories(np.array([1, MISSING, 0])).frame()["score"].to_list() == ["high", None, "low"]
    with pytest.raises(InputError, match="from 0 to 1"):
        ratings.with_categories(np.array([0, 1, 2]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"person": [1, 2], "score": [1]}, "'score' has 1 entries and 'person' has 2"),
        ({"person": np.ones((2, 2))}, "one-dimensional"),
        ({"person": np.array([], int)}, "no rows"),
        ({"person": [1], "category": [1]}, "cannot be called 'category'"),
        ({"person": [1]} | {f"f{index}": [1] for index in range(16)}, "17 facets, and the limit is 16"),
        ({"person": np.broadcast_to(np.uint8(1), 2**31)}, "the limit is 2,000,000,000"),
    ],
)
def test_invalid_arrays_raise_input_error(arrays, message):
    with pytest.raises(InputError, match=message):
        Ratings.from_arrays(**arrays)


def test_rows_exceeding_memory_limit_raise_input_error():
    psutil = pytest.importorskip("psutil")
    if not hasattr(psutil, "RLIMIT_AS"):
        pytest.skip("this system has no address space limit")
    process = psutil.Process()
    column = np.broadcast_to(np.uint8(1), 500_000_000)
    previous_limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**9, previous_limits[1]))
    try:
        with pytest.raises(InputError, match=r"need about 5\.0 GB of memory"):
            Ratings.from_arrays(person=column, score=column)
    finally:
        process.rlimit(psutil.RLIMIT_AS, previous_limits)


@pytest.mark.parametrize(
    ("ratings_per_person", "chunk_count", "expected"),
    [([2, 2, 2, 2], 2, [0, 2, 4]), ([1, 9, 1, 1], 4, [0, 2, 4]), ([3, 3], 1, [0, 2]), ([0, 0], 4, [0, 2])],
)
def test_chunks_cover_all_persons_and_are_not_empty(ratings_per_person, chunk_count, expected):
    offsets = np.cumsum([0, *ratings_per_person])
    assert find_chunk_boundaries(offsets, chunk_count, len(ratings_per_person)).tolist() == expected
