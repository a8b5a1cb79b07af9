"""The output directory. One run at a time writes to it, and a result is replaced only by a complete one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fastrater.errors import InputError, format_option
from fastrater.families.registry import list_fit_tables
from fastrater.fitting.state import FitState
from fastrater.inference.metadata import FitMetadata
from fastrater.progress import log_message
from fastrater.results.schema import get_stored_table_names, is_converged
from fastrater.storage.files import remove_temporary_files, write_atomically
from fastrater.storage.fit_file import FIT_FILE_NAME, Record, open_fit_file, read_record
from fastrater.storage.tables import write_csv

NEXT_FIT_FILE_NAME = "fit.next.h5"  # the file of a run in progress, if fit.h5 holds an earlier run
REPORT_FILE_NAME = "report.html"
_UNCONVERGED_DIRECTORY_NAME = "unconverged"


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, or raise InputError if another run holds its lock."""
    if directory.suffix == ".h5":
        raise InputError(
            f"The {format_option('out')} option must be a directory for {FIT_FILE_NAME} and the tables, "
            f"not {directory}."
        )
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {directory}. Wait for it, or pass another directory as {format_option('out')}."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to the directory {directory}: {error.strerror}.") from error
    try:
        remove_temporary_files(directory)
        yield
    finally:
        lock.release()


def choose_chain_path(directory: Path) -> Path:
    """Return the path for a new run's chains, which does not overwrite an existing fit.h5."""
    return directory / (NEXT_FIT_FILE_NAME if (directory / FIT_FILE_NAME).exists() else FIT_FILE_NAME)


def run_and_write_results(run_fit: Callable[[], FitState], metadata: FitMetadata, directory: Path) -> FitState:
    """Lock `directory`, call `run_fit`, and write the fit that it returns."""
    with lock_output_directory(directory):
        _check_tables_replaceable(directory, list_fit_tables(metadata))
        state = run_fit()
        _write_results(state, directory)
    return state


def _check_tables_replaceable(directory: Path, table_names: list[str]) -> None:
    """Raise InputError if writing the tables would overwrite a file that no earlier fit wrote."""
    replaceable_names = get_stored_table_names(_read_previous_record(directory))
    if replaceable_names is None:  # an unfinished run has no list of its tables
        replaceable_names = table_names if (directory / FIT_FILE_NAME).exists() else []
    for name in table_names:
        path = directory / f"{name}.csv"
        if name not in replaceable_names and path.exists():
            raise InputError(
                f"{path} is not from an earlier fit, and would be lost. "
                f"Pass another directory as {format_option('out')}."
            )


def _write_results(state: FitState, directory: Path) -> None:
    """Write fit.h5 and the tables under temporary names, and rename them once all are complete.

    An unconverged fit does not replace a converged one, and is written to a subdirectory instead.
    """
    previous_record = _read_previous_record(directory)
    if not state.result.converged and is_converged(previous_record):
        subdirectory = directory / _UNCONVERGED_DIRECTORY_NAME
        log_message(f"The converged result in {directory} is kept. The new result is written to {subdirectory}.")
        directory = subdirectory
        previous_record = _read_previous_record(directory)
    with ExitStack() as pending_renames:
        state.save(pending_renames.enter_context(write_atomically(directory / FIT_FILE_NAME)))
        for name in state.table_names:
            table = state.get_table(name)
            write_csv(table, pending_renames.enter_context(write_atomically(directory / f"{name}.csv")))

    stale_table_names = set(get_stored_table_names(previous_record) or ()) - set(state.table_names)
    for path in directory.glob("*.csv"):
        if path.stem in stale_table_names:
            path.unlink()
    if state.draws is not None:
        chain_path = state.draws.path
        state.draws.relocate(directory / FIT_FILE_NAME)
        if chain_path.name == NEXT_FIT_FILE_NAME:
            chain_path.unlink()
    report_path = directory / REPORT_FILE_NAME
    if report_path.exists():
        log_message(f"{report_path} describes the earlier fit. Update it with: fastrater report {directory}")
    state.output_directory = directory


def _read_previous_record(directory: Path) -> Record:
    """Return the record of the fit.h5 in `directory`, or an empty record if there is none."""
    path = directory / FIT_FILE_NAME
    if not path.exists():
        return {}
    with open_fit_file(path) as file:
        return read_record(file)
