import os
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import settings

sys.path.append(str(Path(__file__).parents[1]))  # bench is not an installed package

import fastrater as fr
from bench.paths import DATA_DIRECTORY, UnavailableError, find_public_file

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def require_public_file():
    """Return a function from a name within FASTRATER_DATA to its path.

    A missing file skips the test, or fails it under CI=true.
    """

    def require_file(name: str) -> Path:
        try:
            return find_public_file(name)
        except UnavailableError as error:
            message = f"{error}; searched {DATA_DIRECTORY}"
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(message, pytrace=False)
        pytest.skip(message)

    return require_file


@pytest.fixture(scope="session")
def start_local_cluster():
    """Return a context manager that starts a Dask cluster on loopback and yields its client.

    The scheduler serves a health page even without a dashboard, so its address is set to loopback too.
    """
    distributed = pytest.importorskip("distributed")

    @contextmanager
    def start_cluster(**options):
        options |= {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None, "threads_per_worker": 1}
        with (
            distributed.LocalCluster(
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"}, **options
            ) as cluster,
            distributed.Client(cluster, set_as_default=False) as client,
        ):
            yield client

    return start_cluster


@pytest.fixture(scope="module")
def client(start_local_cluster):
    """Yield the client of a cluster with two worker processes, which are restarted if they exit."""
    with start_local_cluster(n_workers=2) as client:
        yield client


@pytest.fixture(scope="session")
def simulate_ratings():
    """Return a function that simulates ratings from the rating scale model, and returns them with the true measures.

    Persons and raters are assigned to `panels` groups by index modulo `panels`, and each group is fully crossed.
    `gap` is the difference in mean ability between consecutive groups.
    """

    def simulate(persons=60, items=4, raters=4, panels=1, gap=0.0, rater_sd=0.5, thresholds=(-1.2, 0.1, 1.1), seed=0):
        rng = np.random.default_rng(seed)
        true_measures = {
            "person": rng.normal(size=persons) + gap * (np.arange(persons) % panels),
            "item": np.linspace(-0.6, 0.6, items),
            "rater": rater_sd * rng.normal(size=raters),
        }
        codes = _cross_facets(person=range(persons), item=range(items), rater=range(raters))
        is_same_panel = codes["person"] % panels == codes["rater"] % panels
        codes = {facet: facet_codes[is_same_panel] for facet, facet_codes in codes.items()}
        return _sample_scores(codes, true_measures, thresholds, rng), true_measures

    return simulate


def _cross_facets(**elements):
    """Return the element codes [rating] of each facet in a fully crossed design."""
    grids = np.meshgrid(*elements.values(), indexing="ij")
    return {facet: grid.ravel() for facet, grid in zip(elements, grids, strict=True)}


def _sample_scores(codes, measures, thresholds, rng):
    """Return `codes` as a frame with zero-based scores, sampled at location = person - the other facets."""
    location = sum(
        (1 if facet == "person" else -1) * np.asarray(facet_measures)[codes[facet]]
        for facet, facet_measures in measures.items()
    )
    logits = np.cumsum(np.pad(location[:, None] - np.asarray(thresholds), [(0, 0), (1, 0)]), axis=1)
    return pl.DataFrame(codes).with_columns(score=np.argmax(logits + rng.gumbel(size=logits.shape), axis=1))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Run the test in its temporary directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ratings_path(tmp_path):
    """Write 480 simulated ratings to `marks.csv` in the temporary directory, and return its path."""
    fr.simulate(persons=40, items=3, raters=4).frame().write_csv(tmp_path / "marks.csv")
    return tmp_path / "marks.csv"
