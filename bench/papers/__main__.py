"""Replicate the papers' experiments, and write their tables into docs/papers.md. An interrupted run resumes."""

import argparse
import shutil
from pathlib import Path

from bench.papers import accuracy, biases, linacre, real
from bench.papers.experiment import ExperimentRun
from bench.paths import ROOT, WORK_DIRECTORY, UnavailableError
from bench.tables import replace_section

# Each function returns Markdown sections, keyed by their markers in PAPERS_PAGE.
EXPERIMENTS = {
    "accuracy": accuracy.build_sections,
    "biases": biases.build_sections,
    "real": real.build_sections,
    "linacre": linacre.build_sections,
}
PAPERS_PAGE = ROOT / "docs" / "papers.md"


def main() -> None:
    """Run the experiments named on the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench.papers", description=__doc__)
    parser.add_argument("experiments", nargs="*", metavar="EXPERIMENT", help=f"{', '.join(EXPERIMENTS)}; default: all")
    parser.add_argument("--replications", type=int, default=30, help="replications per condition; default: 30")
    parser.add_argument("--data", type=Path, action="append", help="print Tables 6 to 9 for this file; may be repeated")
    parser.add_argument("--threads", type=int, help="threads per fit")
    parser.add_argument("--afresh", action="store_true", help="delete the cached results of earlier runs")
    parser.add_argument("--quick", action="store_true", help="run two replications on small data, and write no docs")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.experiments) - set(EXPERIMENTS):
        parser.error(f"no experiment named {', '.join(sorted(unknown_names))}; choose from {', '.join(EXPERIMENTS)}")
    if arguments.replication_count < 2:
        parser.error(f"--replications must be at least 2 for Monte Carlo standard errors, got {arguments.replications}")
    if arguments.afresh:
        shutil.rmtree(WORK_DIRECTORY / "papers", ignore_errors=True)

    run = ExperimentRun(2 if arguments.quick else arguments.replication_count, arguments.threads, arguments.quick)
    if arguments.data:
        print("\n\n".join(real.build_tables(path, run) for path in arguments.data))
        return
    for name in arguments.experiments or EXPERIMENTS:
        try:
            sections = EXPERIMENTS[name](run)
        except UnavailableError as error:
            print(f"{name} is skipped: {error}")
            continue
        for marker, content in sections.items():
            print(f"\n{marker}\n{content}", flush=True)
            if not run.quick:
                replace_section(PAPERS_PAGE, marker, content)


if __name__ == "__main__":
    main()
