"""Benchmark fastrater against its peers, and write the tables of docs/benchmarks.md."""

import argparse
import sys
import time

from bench.baseline import SourceTree, compare_with_baseline, export_commit
from bench.environments import install_peer
from bench.jobs import JOBS
from bench.paths import UnavailableError
from bench.tables import ResultTable, write_job_section


def main() -> int:
    """Run the jobs named on the command line, and return the exit code."""
    default_jobs = [name for name, job in JOBS.items() if job.runs_by_default]
    optional_jobs = [name for name in JOBS if name not in default_jobs]

    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    jobs_help = f"{', '.join(default_jobs)}; only when named: {', '.join(optional_jobs)}"
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=jobs_help)
    parser.add_argument("--quick", action="store_true", help="run the jobs on small data sets, and write no docs")
    parser.add_argument(
        "--baseline", metavar="COMMIT", help="also run fastrater's adapters at this commit, and write no docs"
    )
    arguments = parser.parse_args()
    if unknown_jobs := set(arguments.jobs) - set(JOBS):
        parser.error(f"no job named {', '.join(sorted(unknown_jobs))}; choose from {', '.join(JOBS)}")

    try:
        baseline = None if arguments.baseline is None else export_commit(arguments.baseline)
    except UnavailableError as error:
        parser.error(f"--baseline: {error}")

    failed_jobs = [name for name in arguments.jobs or default_jobs if not run_job(name, arguments.quick, baseline)]
    if failed_jobs:
        print(f"Failed: {', '.join(failed_jobs)}", file=sys.stderr)
    return 1 if failed_jobs else 0


def run_job(name: str, quick: bool, baseline: SourceTree | None) -> bool:
    """Run a job, and return whether every measurement completed or was skipped. A missed target is not a failure."""
    print(f"\n{name}", flush=True)
    job = JOBS[name]
    table = ResultTable()
    with table.record_errors(name):
        peer_versions = [install_peer(peer) for peer in job.peers]
        start_time = time.perf_counter()
        with compare_with_baseline(baseline, table):
            job.measure(table, quick)
        seconds = time.perf_counter() - start_time
        print(f"{name} took {seconds:.0f} s", flush=True)
        if not quick and baseline is None:
            write_job_section(name, table, peer_versions, seconds)
    return not table.has_failures


if __name__ == "__main__":
    sys.exit(main())
