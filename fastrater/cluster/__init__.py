"""Distributed execution on a Dask cluster. Dask is imported only when a scheduler is passed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fastrater.errors import InputError, format_option
from fastrater.parallel import use_executor

if TYPE_CHECKING:
    from distributed import Client

    from fastrater.cluster.workers import Workers


@contextmanager
def use_cluster(scheduler: str | Client | None, threads: int | None = None) -> Iterator[Workers | None]:
    """Send distributed tasks to a cluster within the context, and yield its workers.

    Args:
        scheduler: a Dask client or its scheduler's address. With None, tasks run locally and None is yielded.
        threads: the number of threads that each worker uses.
    """
    if scheduler is None:
        yield None
        return
    if find_spec("distributed") is None:
        raise InputError(
            f"The {format_option('scheduler')} option needs Dask. Install fastrater with its extra: fastrater[cluster]."
        )
    from fastrater.cluster.workers import connect_workers

    with connect_workers(scheduler, threads) as workers, use_executor(workers):
        yield workers
