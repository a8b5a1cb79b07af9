"""What the experiments share: run settings, the cache of results, and table formatting."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bench.paths import get_work_path

PAPER_MODELS = ("mfrm", "patz1999", "ueno2008", "uto2016", "hrm")  # in the order of Uto and Ueno's tables
MCMC_OPTIONS: dict[str, Any] = {"method": "mcmc", "chains": 2, "warmup": 200, "draws": 300}  # the paper used 100 draws


@dataclass(frozen=True)
class ExperimentRun:
    """The settings of one invocation, with a JSON cache that lets an interrupted run resume."""

    replication_count: int
    threads: int | None
    quick: bool

    def load_or_compute(self, key: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result cached under `key`, calling `compute(self, *arguments)` on a cache miss."""
        path = get_work_path("papers", f"{key}-quick.json" if self.quick else f"{key}.json")
        if not path.exists():
            staging_path = path.with_suffix(".tmp")
            staging_path.write_text(json.dumps(compute(self, *arguments), default=float))
            staging_path.replace(path)
        return json.loads(path.read_text())

    def run_replications(self, key: str, compute: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Return `compute(self, *arguments, index)` for each replication index, caching each result."""
        return [
            self.load_or_compute(f"{key}-{index}", compute, *arguments, index)
            for index in range(self.replication_count)
        ]


def compute_mean_and_se(replicates: ArrayLike) -> tuple[float, float]:
    """Return the mean of `replicates` [replication] and its Monte Carlo standard error."""
    values = np.asarray(replicates)
    return float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values)))


def format_mean_and_se(replicates: ArrayLike, decimals: int = 3) -> str:
    """Return "mean ± standard error" for `replicates` [replication]."""
    mean, standard_error = compute_mean_and_se(replicates)
    return f"{mean:.{decimals}f} ± {standard_error:.{decimals}f}"


def format_markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, escaping any "|" in its cells."""
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)
