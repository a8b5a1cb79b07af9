"""A stopped run loses nothing, and ends with the numbers of an uninterrupted one."""

import os
import signal
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import fastrater as fr
from commands import run_command, start_command
from fastrater.inference import sampling
from fastrater.storage.chains import ChainFile

pytestmark = pytest.mark.usefixtures("working_directory")

KILL_COUNT = int(os.environ.get("FASTRATER_KILLS", 4))


def assert_same_draws(actual, expected):
    for name in ("person", "rater", "thresholds", "person_sd"):
        np.testing.assert_array_equal(actual.draws(name), expected.draws(name))
    assert actual.table("person").equals(expected.table("person"))


def read_committed_sweep_count(path):
    with h5py.File(path, "r", locking=False) as file:
        return int(file["checkpoint/sweeps"][file["checkpoint/commits"][0] % 2])


@pytest.mark.parametrize("commits", [0, 2, 9, 30])
def test_resume_after_interrupt_matches_uninterrupted_run(ratings_path, monkeypatch, commits):
    for name, value in {"INITIAL_DRAW_COUNT": 100, "MAX_DRAW_COUNT": 200, "_WORK_PER_BATCH": 30 * 480 * 8}.items():
        monkeypatch.setattr(sampling, name, value)
    uninterrupted = fr.fit(ratings_path, chains=1)
    commit = ChainFile.commit
    remaining_commits = iter(range(commits))

    def commit_or_interrupt(*args):
        if next(remaining_commits, None) is None:
            raise KeyboardInterrupt
        commit(*args)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(ChainFile, "commit", commit_or_interrupt)
        fr.fit(ratings_path, chains=1, out="out", threads=2)
    with pytest.raises(fr.InputError, match="fastrater resume"):
        fr.load("out/fit.h5")
    assert_same_draws(fr.resume("out/fit.h5", threads=1), uninterrupted)


def test_resume_after_random_kills_matches_uninterrupted_run(capsys):
    """FASTRATER_KILLS=100 runs the long form. The first stop is a Ctrl-C."""
    fr.simulate(persons=300).frame().write_csv("a.csv")
    options = {"chains": 2, "warmup": 100, "draws": 150 * KILL_COUNT}
    earlier = fr.fit("a.csv", method="em", out="out")
    uninterrupted = fr.fit("a.csv", **options)
    arguments = ["fit", "a.csv", "--out", "out", *(f"--{name}={value}" for name, value in options.items())]
    chain_path = Path("out/fit.next.h5")
    rng = np.random.default_rng(0)
    sweep_count = 0
    for kill_index in range(KILL_COUNT):
        process = start_command(*(["resume", "out"] if kill_index else arguments), setup="sampling._WORK_PER_BATCH = 1")
        while process.poll() is None and not (
            chain_path.exists() and read_committed_sweep_count(chain_path) > sweep_count
        ):
            time.sleep(0.002)
        time.sleep(rng.random() * 0.02)
        process.send_signal(signal.SIGKILL if kill_index else signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode != 0
        assert read_committed_sweep_count(chain_path) > sweep_count
        sweep_count = read_committed_sweep_count(chain_path)
        assert fr.load("out").table("rater").equals(earlier.table("rater"))
    code, stdout, _ = run_command(capsys, "resume", "out/fit.h5")
    assert code == (0 if uninterrupted.converged else 3)
    assert_same_draws(fr.load(stdout.rsplit(":", 1)[0].split()[-1]), uninterrupted)


def test_resume_extends_finished_run(capsys, ratings_path):
    fr.fit(ratings_path, draws=30, out="out")
    assert run_command(capsys, "resume", "out/fit.h5", "--draws", 50)[0] == 3
    assert_same_draws(fr.load("out"), fr.fit(ratings_path, draws=50))
    assert run_command(capsys, "resume", "out/fit.h5", "--draws", 40)[0] == 2


def test_resume_rejects_changed_data_and_accepts_moved_data(ratings_path):
    fr.fit(ratings_path, draws=30, out="out")
    header, first, *rows = ratings_path.read_text().splitlines(keepends=True)
    Path("moved.csv").write_text("".join([header, *rows, first]))
    ratings_path.write_text("".join([header, *rows]))
    with pytest.raises(fr.InputError, match="changed"):
        fr.resume("out", draws=40)
    assert fr.resume("out", "moved.csv", draws=40).draws("rater").shape[1] == 40


def test_resume_rejects_checkpoint_of_wrong_shape(ratings_path):
    earlier = fr.fit(ratings_path, draws=30, out="out").draws("rater")
    with h5py.File("out/fit.h5", "r+") as file:
        for slot in ("checkpoint/states_0", "checkpoint/states_1"):
            longer = np.pad(file.pop(slot)[:].reshape(4, -1), ((0, 0), (0, 2)))
            file[slot] = longer.ravel()
    with pytest.raises(fr.InputError, match="another version"):
        fr.resume("out", draws=50)
    assert not Path("out/fit.next.h5").exists()
    np.testing.assert_array_equal(fr.resume("out").draws("rater"), earlier)
