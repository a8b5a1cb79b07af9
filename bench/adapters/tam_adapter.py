"""The R package TAM: joint maximum likelihood for the partial credit model."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.adapters.protocol import AdapterResult, handle_invocation, load_columns, reshape_by_person
from bench.environments import get_executable

# TAM's bias correction is disabled, since neither Facets nor fastrater applies one.
R_SCRIPT = """
suppressMessages(library(TAM)); scores <- as.matrix(read.table("scores.txt"))
seconds <- system.time(fit <- tam.jml(scores, bias = FALSE, verbose = FALSE))[["elapsed"]]
write(c(seconds, fit$theta), "result.txt", ncolumns = 1)
"""


def estimate_measures(data_path: Path) -> AdapterResult:
    """Return the measures `person`, and the `seconds` of `tam.jml` as timed inside R."""
    with TemporaryDirectory() as directory:
        np.savetxt(Path(directory) / "scores.txt", reshape_by_person(load_columns(data_path), "score"), fmt="%d")
        subprocess.run([get_executable("tam", "Rscript"), "-e", R_SCRIPT], cwd=directory, check=True)
        output = np.loadtxt(Path(directory) / "result.txt")
    return {"seconds": output[0], "person": output[1:]}


if __name__ == "__main__":
    handle_invocation(estimate_measures)
