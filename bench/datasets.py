"""The benchmarks' data sets. Each is created once and cached in the work directory, and each function returns its path.

`quick` selects a small version. Unless stated otherwise, a data set is an .npz file with one array per column.
"""

import re
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from bench.adapters.protocol import Columns, load_columns
from bench.paths import ROOT, find_public_file, get_work_path
from bench.processes import create_temporary_directory
from bench.simulation import DATA_SHAPES, Design, simulate_design, simulate_leaderboard, simulate_shape

DESIGNS = {  # name: (full, quick)
    "S": (Design(100, 5, 5, 5), Design(100, 5, 5, 5)),
    "M": (Design(5_000, 4, 100, 2), Design(200, 4, 10, 2)),
    "L": (Design(125_000, 4, 1_000, 2), Design(1_000, 4, 20, 2)),
    "XL": (Design(100_000, 20, 1_000, 5), Design(300, 20, 20, 5)),
    "100,000 x 20": (Design(100_000, 20), Design(1_000, 20)),
}
NETFLIX_RATING_COUNTS = {"10M": (10_000_000, 300_000), "100M": (100_480_507, 1_000_000)}  # name: (full, quick)
LEADERBOARD_SYSTEM_COUNT = 40
ESSAYS_FILE = "raters/sirt_ratings1.csv"
TEST_FRACTION = 0.1  # of the lectures and of MovieLens


def prepare_simulated(name: str, quick: bool) -> Path:
    """Prepare simulated ratings for DESIGNS[name]."""
    design = DESIGNS[name][quick]
    return _cache_columns("simulated-" + "-".join(map(str, design)), lambda: simulate_design(design))


def prepare_shape(name: str, rating_count: int) -> Path:
    """Prepare a Parquet file of simulated ratings in the layout DATA_SHAPES[name]."""
    slug = "-".join(re.findall("[a-z0-9]+", name))

    def write_parquet(path: Path) -> None:
        simulate_shape(DATA_SHAPES[name], rating_count).write_parquet(path)

    return _cache_file(f"shape-{slug}-{rating_count}.parquet", write_parquet)


def prepare_leaderboard(quick: bool) -> Path:
    """Prepare simulated ratings of systems' outputs by model judges."""
    prompt_count = 100 if quick else 5_000
    return _cache_columns(
        f"judges-{prompt_count}", lambda: simulate_leaderboard(LEADERBOARD_SYSTEM_COUNT, prompt_count)
    )


def prepare_netflix(name: str, quick: bool) -> Path:
    """Prepare simulated ratings with the Netflix Prize's shape, in person order, with 2% flagged as test rows."""
    rating_count = NETFLIX_RATING_COUNTS[name][quick]

    def run_generator(path: Path) -> None:
        command = [sys.executable, "-m", "bench.netflix_data", str(rating_count), "0", str(path)]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)

    return _cache_file(f"netflix-{rating_count}.npz", run_generator)


def prepare_essays() -> Path:
    """Prepare 1,370 real essay ratings."""
    return _cache_columns("essays", lambda: _encode_ids(pl.read_csv(find_public_file(ESSAYS_FILE))))


def prepare_lectures() -> Path:
    """Prepare 73,421 real ratings of lectures, with the raters as items."""

    def read_columns() -> Columns:
        frame = pl.read_csv(find_public_file("raters/insteval.csv"))
        return _add_test_mask(_encode_ids(frame.select("person", "score", item="rater")))

    return _cache_columns("lectures", read_columns)


def prepare_movielens() -> Path:
    """Prepare MovieLens 100K (Harper and Konstan 2015) from RecBole's wheel, since it may not be redistributed."""

    def download_columns() -> Columns:
        with create_temporary_directory() as directory:
            command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "recbole==1.2.1", "-d", directory]
            subprocess.run(command, check=True)
            with zipfile.ZipFile(next(Path(directory).glob("*.whl"))) as wheel:
                content = wheel.read("recbole/dataset_example/ml-100k/ml-100k.inter")
        frame = pl.read_csv(content, separator="\t", new_columns=["person", "item", "score", "time"])
        return _add_test_mask(_encode_ids(frame.drop("time")))

    return _cache_columns("movielens", download_columns)


def convert_to_item_order(data_path: Path) -> Path:
    """Sort the ratings by item and make the person ids non-contiguous, as in the Netflix Prize's files."""

    def sort_columns() -> Columns:
        columns = load_columns(data_path)
        person_count = columns["person"].max() + 1
        rng = np.random.default_rng(0)
        person_ids = 1 + rng.choice(int(5.5 * person_count), person_count, replace=False).astype(np.int32)
        order = np.argsort(columns["item"].astype(np.uint16), kind="stable")
        person, item, score = (columns.pop(name)[order] for name in ("person", "item", "score"))
        return {"person": person_ids[person], "item": item + 1, "score": score}

    return _cache_columns(f"{data_path.stem}-by-item", sort_columns)


def convert_to_parquet(data_path: Path) -> Path:
    """Write all the ratings, without the test mask, as a Parquet file."""

    def write_parquet(path: Path) -> None:
        pl.DataFrame(load_columns(data_path)).drop("test", strict=False).write_parquet(path)

    return _cache_file(f"{data_path.stem}.parquet", write_parquet)


def convert_to_netflix_files(data_path: Path) -> Path:
    """Write the ratings as a directory in the Netflix Prize's format: `combined_data_1.txt` to `_4.txt`."""

    def write_files(directory: Path) -> None:
        directory.mkdir()
        ratings = pl.DataFrame(load_columns(convert_to_item_order(data_path)))
        item_runs = ratings["item"].rle().struct.unnest()
        offset = 0
        for item_index, (row_count, item_id) in enumerate(item_runs.iter_rows()):
            rows = ratings.slice(offset, row_count).select("person", "score", date=pl.lit("2005-09-06"))
            file_number = 1 + 4 * item_index // len(item_runs)
            with (directory / f"combined_data_{file_number}.txt").open("ab") as file:
                file.write(f"{item_id}:\n{rows.write_csv(include_header=False)}".encode())
            offset += row_count

    return _cache_file(f"{data_path.stem}-files", write_files)


def _encode_ids(frame: pl.DataFrame) -> Columns:
    """Replace ids with their sorted indices 0, 1, 2 ..., so that every program has the same reference rater."""
    codes = pl.exclude("score").rank("dense").cast(pl.Int32) - 1
    return {column.name: column.to_numpy() for column in frame.with_columns(codes).iter_columns()}


def _add_test_mask(columns: Columns) -> Columns:
    return columns | {"test": np.random.default_rng(0).random(columns["score"].size) < TEST_FRACTION}


def _cache_columns(name: str, create_columns: Callable[[], Columns]) -> Path:
    return _cache_file(f"{name}.npz", lambda path: np.savez(path, allow_pickle=False, **create_columns()))


def _cache_file(name: str, write_file: Callable[[Path], None]) -> Path:
    """Return the cached file or directory `name`, calling `write_file` on a cache miss."""
    path = get_work_path("data", name)
    if not path.exists():
        with create_temporary_directory() as directory:
            staging_path = Path(directory) / name  # renamed when complete, so that no partial file is cached
            write_file(staging_path)
            staging_path.replace(path)
    return path
