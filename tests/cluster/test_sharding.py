"""A fit of sharded ratings must match the fit of the same ratings in one process."""

import os
import pickle
import re
import signal
from collections import Counter
from dataclasses import asdict, dataclass
from functools import reduce
from itertools import combinations, pairwise

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import fastrater as fr
from commands import run_command
from fastrater.cluster.model_data import build_sharded_model_data
from fastrater.model.catalog import get_named_model
from fastrater.model.data import ModelData
from fastrater.model.invariances import find_translation_invariances
from fastrater.model.shards import (
    LocalShards,
    ShardedStore,
    concatenate_parts,
    reduce_results,
    slice_argument,
    split_by_person,
)
from fastrater.model.terms import build_model_terms
from fastrater.ratings import Store
from fastrater.ratings.store import WEIGHT_COLUMN

pytest.importorskip("distributed")

RATING_CODES = st.tuples(st.integers(0, 7), st.integers(0, 3), st.integers(0, 3))  # person, item, rater


def write_parquet_parts(frame, directory):
    """Write the rows to three files in random order, so that every file has some ratings of each person."""
    directory.mkdir(exist_ok=True)
    shuffled = frame.sample(fraction=1, shuffle=True, seed=0)
    for index, part in enumerate(shuffled.iter_slices(len(frame) // 3 + 1)):
        part.write_parquet(directory / f"part-{index}.parquet")
    return directory


def assert_fits_match(sharded_fit: fr.Fit, local_fit: fr.Fit):
    assert sharded_fit.converged
    assert sharded_fit._state.metadata.input_summary == local_fit._state.metadata.input_summary
    assert sharded_fit.log_likelihood == pytest.approx(local_fit.log_likelihood, abs=0.05)
    for name, expected in local_fit._state.result.estimates.items():
        actual = sharded_fit._state.result.estimates[name]
        np.testing.assert_allclose(actual[..., :2], expected[..., :2], rtol=0, atol=1e-3)
    assert sharded_fit.tables == local_fit.tables
    assert sharded_fit.bridges().equals(local_fit.bridges())
    for name in local_fit.tables:
        assert_frame_equal(sharded_fit.table(name), local_fit.table(name), rel_tol=1e-3, abs_tol=1e-3)


def fit_and_compare(client, source, **options) -> tuple[fr.Fit, fr.Fit]:
    """Return the sharded fit and the local fit, after asserting that they match."""
    local_fit = fr.fit(source, method="em", **options)
    sharded_fit = fr.fit(source, method="em", scheduler=client, **options)
    assert sharded_fit._state.training_data is None
    assert_fits_match(sharded_fit, local_fit)
    return sharded_fit, local_fit


@pytest.fixture(scope="module")
def essay_frame():
    """Text ids, missing scores, an item with a shorter scale, and a whole shard of persons without a score."""
    frame = fr.simulate("uto2016", persons=600, raters=30, design="judge-pair", seed=2).frame()
    is_first_item = pl.col("item") == frame["item"][0]
    score = pl.when(is_first_item).then(pl.col("score").clip(upper_bound=3)).otherwise("score")
    is_absent = pl.col("person").is_in(frame["person"].unique(maintain_order=True)[:100].implode())
    return frame.with_columns(
        score=pl.when(is_absent).then(-9).otherwise(score),
        person="p" + pl.col("person"),
        w=pl.int_range(pl.len()) % 7 / 4,
    )


@pytest.fixture(scope="module")
def low_rank_directory(tmp_path_factory):
    ratings = fr.simulate("rasch-svd", persons=400, items=40, raters=1, rank=2)
    frame = ratings.frame().drop("rater").sample(fraction=0.7, seed=0)
    return write_parquet_parts(frame, tmp_path_factory.mktemp("low_rank"))


@pytest.mark.parametrize(
    "options",
    [
        {"model": "uto2016", "weight": "w", "cut": 3},
        {"location": "person - item - rater - item:rater", "anchors": {"item": {"2": 0.5}}},
        {"model": "person-style"},
        {"location": "person - item - rater - person:item", "thresholds": "rater", "anchors": {"item": {"2": 0.5}}},
        {"model": "rasch-svd"},
        {"model": "svd", "convention": "paper", "rank": 1},
    ],
    ids=["weights", "anchors", "person-style", "person:item", "rasch-svd", "svd"],
)
def test_sharded_tables_match_local_tables(client, essay_frame, tmp_path, options):
    _, local_fit = fit_and_compare(client, write_parquet_parts(essay_frame, tmp_path), missing=-9, **options)
    assert local_fit._state.metadata.layout.item_max_categories is not None


def test_low_rank_person_subsamples_are_independent_of_shards(client, low_rank_directory, monkeypatch):
    # Make a small data set take the code path of large ones.
    monkeypatch.setattr("fastrater.families.lowrank.variational._MIN_STAGE_PERSONS", 50)
    monkeypatch.setattr("fastrater.families.lowrank.variational._MIN_STAGE_RATINGS", 0)
    monkeypatch.setattr("fastrater.families.lowrank.variational._MIN_STAGE_RATINGS_PER_ITEM", 0)
    monkeypatch.setattr("fastrater.families.lowrank.features._MAX_SAMPLE_SIZE", 200)
    monkeypatch.setattr("fastrater.families.lowrank.variational._TOLERANCES", (1e-3, 1e-3))
    sharded_fit, local_fit = fit_and_compare(client, low_rank_directory, model="rasch-svd")

    frame = fr.read(low_rank_directory).frame()
    new_scores = np.random.default_rng(0).integers(1, 6, len(frame))
    new_frame = frame.with_columns(pl.col("item").shuffle(0), score=new_scores)
    assert np.abs(local_fit._state.result.family_arrays["item_factors"]).max() > 0.3
    np.testing.assert_allclose(sharded_fit.predict(new_frame), local_fit.predict(new_frame), rtol=0, atol=1e-3)
    assert_frame_equal(sharded_fit.score(new_frame), local_fit.score(new_frame), abs_tol=1e-3)


def test_sharded_fit_detects_disconnected_subsets(client, tmp_path):
    panel = (pl.col("person").rank("dense") % 3).cast(pl.String)
    frame = fr.simulate("mfrm", persons=90).frame().with_columns(rater=panel + "-" + pl.col("rater"))
    sharded_fit, _ = fit_and_compare(client, write_parquet_parts(frame, tmp_path))
    assert sharded_fit.table("rater")["subset"].max() == 3


def test_sparse_raters_in_several_row_ranges_match_local_fit(client, tmp_path, monkeypatch):
    """With few ratings per rater, the likelihood is averaged over the raters' posterior variance."""
    monkeypatch.setattr("fastrater.cluster.dataset.ROWS_PER_PARTITION", 350)
    path = tmp_path / "ratings.parquet"
    fr.simulate(persons=300, raters=300, design="judge-pair").frame().write_parquet(path)
    fit_and_compare(client, path)


def test_uneven_files_with_fewer_persons_than_shards_match_local_fit(client, tmp_path):
    frame = fr.simulate("mfrm", persons=3).frame()
    parts = [frame.clear(), frame, frame.select(frame.columns[::-1]), frame.with_columns(score=None), frame.clear()]
    for index, part in enumerate(parts):
        part.write_parquet(tmp_path / f"part-{index}.parquet")
    fit_and_compare(client, tmp_path)


def test_files_with_different_columns_raise_input_error(client, tmp_path):
    frame = fr.simulate("mfrm", persons=3).frame()
    frame.write_parquet(tmp_path / "part-0.parquet")
    frame.drop("rater").write_parquet(tmp_path / "part-9.parquet")
    with pytest.raises(fr.InputError, match=r"part-9\.parquet differ"):
        fr.fit(tmp_path, method="em", scheduler=client)


def test_command_line_saves_sharded_fit_that_predicts(client, tmp_path, capsys):
    ratings = fr.simulate("mfrm", persons=200)
    path = tmp_path / "essays.parquet"
    ratings.frame().cast({"score": pl.Float32}).write_parquet(path)
    options = ["--method", "em", "--scheduler", client.scheduler.address, "--out", tmp_path / "fit"]
    exit_code, stdout, _ = run_command(capsys, "fit", path, *options)
    assert exit_code == 0
    assert "Most severe" in stdout

    sharded_fit = fr.load(tmp_path / "fit")
    local_fit = fr.fit(path, method="em")
    assert_fits_match(sharded_fit, local_fit)
    np.testing.assert_allclose(sharded_fit.predict(ratings), local_fit.predict(ratings), atol=1e-3)
    with pytest.raises(fr.InputError, match="did not store its training data"):
        sharded_fit.statistics.unexpected()
    with pytest.raises(fr.InputError, match="does not store its ratings"):
        sharded_fit.top(sharded_fit.table("person")["id"][0])


@pytest.mark.parametrize("model", ["andrich", "rasch-svd"])
def test_placement_is_stable_and_tables_survive_killed_worker(client, low_rank_directory, monkeypatch, model):
    from fastrater.cluster.remote import RemoteShards

    original_update = RemoteShards.update_reduce
    placements = []
    pids_to_kill = []

    def update_and_record_placement(shards: RemoteShards, *arguments):
        if len(placements) == 3 and pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)
        result = original_update(shards, *arguments)
        placements.append([client.who_has([state])[state.key] for state in shards.states])
        return result

    monkeypatch.setattr(RemoteShards, original_update.__name__, update_and_record_placement)
    expected = fr.fit(low_rank_directory, model, method="em", scheduler=client)
    assert all(placement == placements[0] for placement in placements)
    assert sorted(Counter(address for (address,) in placements[0]).values()) == [4, 4]

    (first_shard_address,) = placements[0][0]
    pids_to_kill.append(client.run(os.getpid)[first_shard_address])
    placements.clear()
    actual = fr.fit(low_rank_directory, model, method="em", scheduler=client)
    client.wait_for_workers(2)
    assert placements[-1] != placements[0]
    for name in expected.tables:
        assert actual.table(name).equals(expected.table(name))


def test_coordinator_traffic_is_bounded_by_element_count(client, tmp_path, monkeypatch):
    """In this design, few (item, rater) pairs occur twice, so the distinct pairs grow with the ratings."""
    from fastrater.cluster.dataset import list_row_ranges, scan_dataset
    from fastrater.cluster.shuffle import load_sharded_store
    from fastrater.cluster.workers import Workers

    sizes = {"person": 500, "item": 1000, "rater": 1000}
    original_reduce = Workers.reduce
    message_sizes = []

    def reduce_and_record_size(workers, merge, futures):
        message_sizes.append(len(pickle.dumps(client.gather(futures))))
        return original_reduce(workers, merge, futures)

    def measure_setup(rating_count):
        """Return the linking sample's size, and the bytes received while the model data are built."""
        rng = np.random.default_rng(0)
        columns = {name: rng.integers(size, size=rating_count) for name, size in sizes.items()}
        frame = pl.DataFrame(columns | {"score": rng.integers(5, size=rating_count)})
        directory = write_parquet_parts(frame, tmp_path / str(rating_count))
        message_sizes.clear()
        workers = Workers(client, None)
        store = load_sharded_store(workers, scan_dataset(workers, str(directory), list_row_ranges(directory), {}))
        model_data = build_sharded_model_data(
            "adjacent", build_model_terms(get_named_model("mfrm"), "default", 4), store, None
        )
        return len(model_data.metadata.linking_columns["person"]), sum(message_sizes)

    monkeypatch.setattr(Workers, "reduce", reduce_and_record_size)
    _, small_byte_count = measure_setup(25_000)
    sample_size, large_byte_count = measure_setup(400_000)
    assert sample_size < 4 * sum(sizes.values())
    assert large_byte_count < 1.5 * small_byte_count


@pytest.mark.parametrize(
    ("options", "replaced_columns", "message"),
    [
        ({"model": "hrm"}, {}, "cannot be sharded"),
        ({"wide": "item"}, {}, "wide option cannot"),
        ({"weight": "w"}, {"w": pl.lit(-1)}, "The weight '-1' in row"),
        ({}, {"score": pl.lit(2)}, "two categories"),
        ({}, {"rater": pl.when(pl.int_range(pl.len()) > 0).then("rater")}, "'rater' is blank in row"),
        ({}, {"score": pl.when(pl.int_range(pl.len()) > 0).then("score").otherwise(99)}, r"missing\W+99"),
    ],
)
def test_invalid_sharded_fit_raises_input_error(client, tmp_path, options, replaced_columns, message):
    frame = fr.simulate("mfrm", persons=40).frame().with_columns(**replaced_columns)
    with pytest.raises(fr.InputError, match=message):
        fr.fit(write_parquet_parts(frame, tmp_path), method="em", scheduler=client, **options)


@settings(max_examples=40)
@given(st.lists(RATING_CODES, min_size=1, max_size=60))
def test_linking_sample_has_rank_of_full_design(rows):
    def compute_rank(columns, names):
        return np.linalg.matrix_rank(np.hstack([np.eye(8)[columns[name]] for name in names]))

    facets = ("person", "item", "rater")
    columns = dict(zip(facets, np.array(rows, np.uint8).T.copy(), strict=True))
    store = Store.build(columns | {"category": np.zeros(len(rows), np.uint8)}, dict.fromkeys([*columns, "category"], 8))
    terms = build_model_terms(get_named_model("mfrm"), "default", 7, False)
    sample = build_sharded_model_data(
        "adjacent", terms, ShardedStore.from_shards(LocalShards(store), store.sizes), None
    ).metadata.linking_columns
    for names in (facets, *combinations(facets, 2)):
        assert compute_rank(sample, names) == compute_rank(columns, names)


@dataclass(frozen=True)
class InProcessShards(LocalShards):
    """Several shards in this process: the inherited state is a list with one entry per shard."""

    boundaries: list[int]

    def call_on_shards(self, function, arguments):
        return [
            function(state, *(slice_argument(argument, slice(start, stop)) for argument in arguments))
            for state, (start, stop) in zip(self.state, pairwise(self.boundaries), strict=True)
        ]

    def map(self, function, *arguments):
        return InProcessShards(self.call_on_shards(function, arguments), self.boundaries)

    def map_reduce(self, function, *arguments):
        return reduce(reduce_results, self.call_on_shards(function, arguments))


@settings(max_examples=25)
@given(st.lists(RATING_CODES, min_size=1, max_size=40))
def test_sharded_person_cells_match_local_layout(rows):
    def build_store(start, stop):
        codes = np.array(
            [(person - start, item, rater, item % 3) for person, item, rater in rows if start <= person < stop]
        )
        sizes = {"person": stop - start, "item": 4, "rater": 4, "category": 3}
        store = Store.build(dict(zip(sizes, codes.reshape(-1, 4).T.astype(np.uint8, order="C"), strict=True)), sizes)
        return store.with_columns({WEIGHT_COLUMN: (store.columns["rater"] + np.float32(1)).view(np.uint32)})

    model = fr.Model("person - person:item - person:rater - item:rater", "person", "person")
    terms = build_model_terms(model, "default", 2)
    boundaries = [0, 1, 5, 8]
    full_store = build_store(0, 8)
    shards = InProcessShards([build_store(start, stop) for start, stop in pairwise(boundaries)], boundaries)
    sharded = build_sharded_model_data("adjacent", terms, ShardedStore.from_shards(shards, full_store.sizes), None)
    local = ModelData.build("adjacent", terms, full_store, None)
    for actual, expected in zip(sharded.layout.blocks, local.layout.blocks, strict=True):
        np.testing.assert_equal(asdict(actual.elements), asdict(expected.elements))
        np.testing.assert_allclose(
            sharded.compute_weight_proportions(actual), local.compute_weight_proportions(expected)
        )
    np.testing.assert_equal(
        [invariance.free_sets for invariance in find_translation_invariances(sharded)],
        [invariance.free_sets for invariance in find_translation_invariances(local)],
    )

    def join_and_split(shard: ModelData, shared, person_values):
        return split_by_person(shard, concatenate_parts(shard.layout, shared, person_values))

    values = np.arange(len(local.layout))
    shared, person_values = split_by_person(sharded, values)
    _, person_values = sharded.shards.map_reduce(join_and_split, shared, person_values)
    np.testing.assert_array_equal(concatenate_parts(sharded.layout, shared, person_values), values)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=20))
def test_reduction_order_is_independent_of_placement(placement):
    from fastrater.cluster.remote import _ROOT_NODE, _reduce_leaves, _reduce_subtrees
    from fastrater.cluster.serialization import RemoteValue, deserialize

    class Expression(str):
        """Records the order of additions in parentheses."""

        def __add__(self, other):
            return Expression(f"({self} {other})")

    def reduce_shards(shard_workers):
        subtrees = []
        for worker in set(shard_workers):
            shards = tuple(np.flatnonzero(np.equal(shard_workers, worker)).tolist())
            outputs = [RemoteValue(None, 0, Expression(shard)) for shard in shards]
            subtrees.append(_reduce_leaves(len(shard_workers), shards, *outputs))
        return deserialize(_reduce_subtrees(*subtrees))[_ROOT_NODE]

    assert reduce_shards(placement) == reduce_shards([0] * len(placement))
    assert re.findall(r"\d+", reduce_shards(placement)) == [str(shard) for shard in range(len(placement))]
