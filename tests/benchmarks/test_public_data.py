"""FASTRATER_DATA and CI decide whether a test that reads public data passes, skips or fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TEST_ID = "tests/ratings/test_files.py::test_public_data_sets_read_with_defaults[classic/lsat6.csv]"


def run_public_data_test(data_directory: Path, ci_value: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"FASTRATER_DATA": str(data_directory), "CI": ci_value}
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", TEST_ID]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("ci_value", "exit_code", "summary"), [("", 0, "1 skipped"), ("true", 1, "1 failed")])
def test_missing_file_fails_only_in_ci(tmp_path, ci_value, exit_code, summary):
    result = run_public_data_test(tmp_path, ci_value)
    assert result.returncode == exit_code, result.stdout
    assert summary in result.stdout
    assert "classic/lsat6.csv is missing: set FASTRATER_DATA" in result.stdout


def test_file_in_configured_directory_is_read(tmp_path):
    (tmp_path / "classic").mkdir()
    (tmp_path / "classic" / "lsat6.csv").write_text("person,item,score\na,x,0\na,y,1\nb,x,1\nb,y,0\n")
    result = run_public_data_test(tmp_path, "true")
    assert "1 passed" in result.stdout, result.stdout
