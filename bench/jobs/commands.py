"""Wall time of whole processes, from start to exit: imports, compilation and fitting."""

from pathlib import Path

from bench import datasets
from bench.baseline import RELEASED_COMMIT, WORKING_TREE, SourceTree, active_comparison, export_commit
from bench.jobs.sampling import NUTS_SETTINGS, PAPER_MODELS
from bench.paths import find_public_file
from bench.processes import create_temporary_directory, run_adapter, run_command, time_command
from bench.tables import ResultTable

SIMULATE = "simulate --out essays.csv"
FIT = "fit essays.csv"
FIT_EM = "fit essays.csv --method em"


def measure_startup(table: ResultTable, quick: bool) -> None:
    """Time `fastrater fit` on the essays: with a warm cache against NumPyro, and with a cold one against nutpie."""
    arguments = ("fit", find_public_file(datasets.ESSAYS_FILE))
    run_command(*arguments)  # populates the kernel cache
    warm_seconds = run_command(*arguments)["process_seconds"]
    numpyro = run_adapter("numpyro", datasets.prepare_essays(), model="mfrm", **NUTS_SETTINGS)
    table.add_speedup("`fastrater fit`", warm_seconds, "NumPyro", numpyro["process_seconds"], minimum=3)

    cold_seconds = run_command(*arguments, cold_cache=True)["process_seconds"]
    nutpie = run_adapter("nutpie", datasets.prepare_essays(), cold_cache=True, **NUTS_SETTINGS)
    table.add_speedup("`fastrater fit`, cold cache", cold_seconds, "nutpie", nutpie["process_seconds"], minimum=1)


def measure_compare(table: ResultTable, quick: bool) -> None:
    """Time `fastrater compare` on five models against NumPyro on one."""
    data_path = datasets.prepare_simulated("S", quick)
    arguments = ("compare", datasets.convert_to_parquet(data_path), "--models", ",".join(PAPER_MODELS))
    run_command(*arguments)  # populates the kernel cache
    seconds = run_command(*arguments)["process_seconds"]
    numpyro = run_adapter("numpyro", data_path, model="mfrm", **NUTS_SETTINGS)
    table.add_speedup("five models on S", seconds, "NumPyro, `mfrm` only", numpyro["process_seconds"], minimum=1)


def measure_first_run(table: ResultTable, quick: bool) -> None:
    """Time the README's commands with empty kernel caches, in the working tree and at the released commit."""
    comparison = active_comparison.get()
    baseline = export_commit(RELEASED_COMMIT) if comparison is None else comparison.tree
    # The working tree runs first, so a cold page cache cannot inflate the ratio.
    current_seconds = time_first_runs(WORKING_TREE)
    baseline_seconds = time_first_runs(baseline)
    rows = [
        (f"`{SIMULATE}`", [SIMULATE], None),
        (f"then `{FIT}`", [FIT], None),
        ("both commands", [SIMULATE, FIT], 2 if baseline.label == RELEASED_COMMIT else None),
        (f"`{FIT_EM}`", [FIT_EM], None),
    ]
    for label, commands, min_speedup in rows:
        current_total = sum(current_seconds[command] for command in commands)
        baseline_total = sum(baseline_seconds[command] for command in commands)
        table.add_speedup(label, current_total, baseline.label, baseline_total, minimum=min_speedup)


def time_first_runs(tree: SourceTree) -> dict[str, float]:
    """Return each command's seconds. SIMULATE and FIT share one empty kernel cache, and FIT_EM has another."""
    tree.compile_bytecode()
    tree.verify_imports()
    seconds = {}
    with create_temporary_directory() as directory:
        for commands in ([SIMULATE, FIT], [FIT_EM]):
            with create_temporary_directory() as cache_directory:
                for command in commands:
                    # A separate output directory keeps FIT_EM from finding FIT's results.
                    arguments = command.split() + (["--out", "em-fit"] if command == FIT_EM else [])
                    seconds[command] = time_command(tree, arguments, Path(directory), Path(cache_directory))
                if not any(path.is_file() for path in Path(cache_directory).rglob("*")):
                    raise RuntimeError(f"{tree.label} wrote nothing to NUMBA_CACHE_DIR, so it used another cache")
    return seconds
