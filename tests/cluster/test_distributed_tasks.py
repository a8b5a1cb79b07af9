"""Chains, folds and replications on a cluster must give the same results as in one process."""

import os
import signal
import socket

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import fastrater as fr
from commands import run_command, run_python
from fastrater.cluster import use_cluster
from fastrater.errors import format_option, use_command_line_style
from fastrater.parallel import distribute_tasks
from fastrater.storage.chains import ChainFile

SHORT_CHAINS = {"chains": 2, "warmup": 20, "draws": 40}


@pytest.fixture(scope="module")
def ratings():
    return fr.simulate("mfrm", persons=40, seed=1)


def test_tasks_run_on_workers_and_return_in_order(client):
    with use_cluster(client):
        tasks, pids = zip(*distribute_tasks(lambda task: (task, os.getpid()))(range(20)), strict=True)
    assert tasks == tuple(range(20))
    assert set(pids) <= set(client.run(os.getpid).values())


@pytest.mark.parametrize(("is_command_line", "expected"), [(True, "--item-top"), (False, "item_top")])
def test_workers_format_options_in_callers_style(client, is_command_line, expected):
    with use_command_line_style(is_command_line), use_cluster(client):
        assert list(distribute_tasks(format_option)(["item_top"])) == [expected]


@pytest.mark.parametrize("model", ["uto2016", "hrm", "rasch-svd"])
def test_distributed_draws_match_local_draws(client, ratings, model):
    local_fit = fr.fit(ratings, model, method="mcmc", **SHORT_CHAINS)
    distributed_fit = fr.fit(ratings, model, method="mcmc", scheduler=client, **SHORT_CHAINS)
    np.testing.assert_array_equal(distributed_fit.draws("person"), local_fit.draws("person"))


def test_draws_are_unchanged_when_worker_is_killed(client, ratings, monkeypatch):
    expected = fr.fit(ratings, **SHORT_CHAINS)
    original_commit = ChainFile.commit
    killed_pids = []

    def commit_and_kill_worker(*arguments):
        original_commit(*arguments)
        if not killed_pids:
            busy_address = next(address for address, keys in client.has_what().items() if keys)
            killed_pids.append(client.run(os.getpid)[busy_address])
            os.kill(killed_pids[0], signal.SIGKILL)

    monkeypatch.setattr(ChainFile, "commit", commit_and_kill_worker)
    monkeypatch.setattr("fastrater.inference.sampling._WORK_PER_BATCH", 160_000)
    actual = fr.fit(ratings, scheduler=client, **SHORT_CHAINS)
    np.testing.assert_array_equal(actual.draws("person"), expected.draws("person"))
    client.wait_for_workers(2)
    assert killed_pids[0] not in client.run(os.getpid).values()


@pytest.mark.parametrize(
    "compute_table",
    [
        lambda ratings, **options: fr.compare(ratings, "mfrm,uto2016", **SHORT_CHAINS, **options).table,
        lambda ratings, **options: fr.compare(ratings, "mfrm,uto2016", criterion="held-out", **options).table,
        lambda ratings, **options: fr.evaluate(ratings, "uto2016", method="em", folds=3, **options),
        lambda ratings, **options: fr.recover(replications=3, persons=30, **options),
        lambda ratings, **options: fr.judge_pairs(ratings, "mfrm", replications=3, **options),
    ],
    ids=["models", "held-out", "folds", "replications", "judge-pairs"],
)
def test_distributed_table_matches_local_table(client, ratings, compute_table):
    assert_frame_equal(compute_table(ratings), compute_table(ratings, scheduler=client))


def test_command_line_fits_and_resumes_with_scheduler_address(client, ratings, tmp_path, capsys):
    path = tmp_path / "essays.csv"
    ratings.frame().write_csv(path)
    scheduler_options = ["--scheduler", client.scheduler.address]
    run_command(capsys, "fit", path, "--out", tmp_path / "fit", "--draws", 600, *scheduler_options)
    assert run_command(capsys, "resume", tmp_path / "fit", "--draws", 1000, *scheduler_options)[0] == 0
    np.testing.assert_array_equal(fr.load(tmp_path / "fit").draws("rater"), fr.fit(path, draws=1000).draws("rater"))


def test_jmle_on_cluster_raises_input_error(client, ratings):
    with pytest.raises(fr.InputError, match="jmle"):
        fr.fit(ratings, method="jmle", scheduler=client)


def test_input_error_on_worker_reaches_caller(client):
    with pytest.raises(fr.InputError, match="persons must be a whole number"):
        fr.recover(persons=-1, scheduler=client)


def test_empty_scheduler_address_raises_input_error(ratings):
    pytest.importorskip("distributed")
    with pytest.raises(fr.InputError, match="must be an address"):
        fr.fit(ratings, scheduler="")


def test_version_mismatch_raises_input_error(client, ratings, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.0")
    with pytest.raises(fr.InputError, match=r"fastrater 0\.0, and tcp://"):
        fr.fit(ratings, scheduler=client)


def test_unreachable_scheduler_raises_input_error(ratings, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("fastrater.cluster.workers._CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        port = non_listening_socket.getsockname()[1]
        with pytest.raises(fr.InputError, match="Cannot reach"):
            fr.fit(ratings, scheduler=f"tcp://127.0.0.1:{port}")


def test_in_process_workers_raise_input_error(ratings, start_local_cluster):
    with (
        start_local_cluster(n_workers=1, processes=False) as client,
        pytest.raises(fr.InputError, match="processes=True"),
    ):
        fr.fit(ratings, scheduler=client)


def test_local_fit_imports_no_dask_and_opens_no_port():
    code = "import sys, psutil, fastrater as fr; fr.fit(fr.simulate(), draws=8)\n"
    code += "print({'dask', 'distributed'} & set(sys.modules), psutil.Process().net_connections())"
    assert run_python(code) == "set() []"
