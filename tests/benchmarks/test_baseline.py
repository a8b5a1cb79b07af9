"""Exported commits, the `first_run` job and `--baseline`."""

from pathlib import Path

import numpy as np
import pytest

from bench import processes
from bench.baseline import PACKAGE_DIRECTORIES, WORKING_TREE, SourceTree, compare_with_baseline, export_commit
from bench.jobs.commands import time_first_runs
from bench.paths import ROOT, UnavailableError, get_work_path
from bench.tables import ResultTable


@pytest.fixture(autouse=True)
def isolate_work_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{get_work_path.__module__}.WORK_DIRECTORY", tmp_path / "work")


def create_stub_tree(root: Path, main_source: str) -> SourceTree:
    for directory in PACKAGE_DIRECTORIES.values():
        (root / directory).mkdir(parents=True)
        (root / directory / "__init__.py").touch()
    (root / "fastrater" / "__main__.py").write_text(main_source)
    return SourceTree("stub", root)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the source tree is not a git clone")
def test_exported_commit_and_working_tree_import_separate_packages(tmp_path):
    tree = export_commit("HEAD")
    assert tree.root.is_relative_to(tmp_path / "work")
    assert export_commit("HEAD") == tree
    tree.verify_imports()
    WORKING_TREE.verify_imports()


def test_unknown_revision_raises_unavailable_error():
    with pytest.raises(UnavailableError):
        export_commit("no-such-revision")


def test_tree_without_packages_fails_verification(tmp_path):
    with pytest.raises(RuntimeError, match="fastrater was imported from"):
        SourceTree("empty", tmp_path).verify_imports()


def test_first_run_shares_a_cache_only_between_readme_commands(tmp_path):
    log_path = tmp_path / "cache-sizes.txt"
    main_source = f"""
import os, pathlib, sys
cache = pathlib.Path(os.environ["NUMBA_CACHE_DIR"])
cache.mkdir(exist_ok=True)
with open({str(log_path)!r}, "a") as log:
    print(sys.argv[1], len(list(cache.iterdir())), file=log)
(cache / sys.argv[1]).touch()
"""
    time_first_runs(create_stub_tree(tmp_path / "stub", main_source))
    assert log_path.read_text().splitlines() == ["simulate 0", "fit 1", "fit 0"]


def test_first_run_rejects_tree_that_ignores_cache_directory(tmp_path):
    with pytest.raises(RuntimeError, match="wrote nothing to NUMBA_CACHE_DIR"):
        time_first_runs(create_stub_tree(tmp_path / "stub", ""))


def test_baseline_repeats_only_fastrater_adapters(tmp_path, monkeypatch):
    baseline = SourceTree("abc1234", tmp_path)
    calls = []

    def run_stub_adapter(tree, adapter, data_path, **settings):
        calls.append((tree, adapter))
        return {"seconds": np.array([3.0 if tree == baseline else 1.5]), "rmse": 0.8, "process_seconds": 9.0}

    monkeypatch.setattr(processes, "run_adapter_in_tree", run_stub_adapter)
    table = ResultTable()
    with compare_with_baseline(baseline, table):
        assert processes.run_adapter("fastrater", Path("S.npz"), task="scaling")["seconds"] == 1.5
        processes.run_adapter("mirt", Path("S.npz"))
    assert calls == [(WORKING_TREE, "fastrater"), (baseline, "fastrater"), (None, "mirt")]
    assert table.to_markdown().splitlines()[2:] == [
        "| S, task=scaling: seconds[0] | 1.50 s | abc1234: 3.00 s | 2.00x as fast |  |  |"
    ]
