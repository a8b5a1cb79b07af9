"""Task submission to a Dask cluster.

Every value on a worker is the result of a task, so the scheduler can recompute it if the worker is lost.
"""

import os
import socket
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.client import FutureCancelledError

from fastrater.cluster.serialization import RemoteValue, deserialize, serialize
from fastrater.errors import InputError, format_option, is_command_line_style, use_command_line_style
from fastrater.parallel import use_single_threaded_blas, use_threads
from fastrater.progress import log_message

_CONNECT_TIMEOUT_SECONDS = 10
_REDUCTION_FAN_IN = 8
_PENDING_TASKS_PER_WORKER = 3  # later tasks are created lazily, so they take no memory
# An idle worker steals tasks, and their shards with them, unless their key is one that Dask's `default-task-durations`
# lists as instant. A strict worker restriction would prevent stealing too, but the task could not outlive that worker.
_UNSTEALABLE_TASK_KEY = "split-shuffle"


@dataclass(frozen=True)
class Workers:
    """An executor backed by a Dask client."""

    client: Client
    threads: int | None  # per worker

    def get_addresses(self) -> list[str]:
        """Return the sorted addresses of the live workers."""
        return sorted(self.client.nthreads())

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        """Run one task on any worker. Arguments that are futures are replaced by their results."""
        return self._submit_tasks(function, [arguments])[0]

    def submit_to(
        self, address: str | None, function: Callable[..., Any], tasks: Sequence[Sequence[Any]]
    ) -> list[Future]:
        """Run `function(*task)` for each task on the worker at `address`, or else on one that holds the arguments."""
        placement = {"workers": [address], "allow_other_workers": True} if address else {}
        return self._submit_tasks(function, tasks, key=_UNSTEALABLE_TASK_KEY, **placement)

    def upload(self, value: object) -> Future:
        """Return a future of `value` as a RemoteValue, which is transferred once to each worker that needs it."""
        return self.upload_serialized(serialize(value))

    def upload_serialized(self, payload: bytes) -> Future:
        """Upload a value that is already serialized."""
        return self.submit(_load_remote_value, payload)

    def reduce(self, merge: Callable[..., Any], futures: list[Future]) -> Any:
        """Return the tree reduction of the futures' results by `merge(*results)`. Only the root runs locally."""
        while len(futures) > _REDUCTION_FAN_IN:
            starts = range(0, len(futures), _REDUCTION_FAN_IN)
            futures = [self.submit(merge, *futures[start : start + _REDUCTION_FAN_IN]) for start in starts]
        return merge(*self.client.gather(futures))

    def map(self, function: Future, tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield the result of an uploaded function for each task, in order."""
        max_pending_count = _PENDING_TASKS_PER_WORKER * max(len(self.get_addresses()), 1)
        pending: deque[Future] = deque()
        for task in tasks:
            pending.append(self.submit(_call_remote_function, function, serialize(task)))
            if len(pending) > max_pending_count:
                yield deserialize(pending.popleft().result())
        while pending:
            yield deserialize(pending.popleft().result())

    def _submit_tasks(
        self, function: Callable[..., Any], tasks: Sequence[Sequence[Any]], **options: Any
    ) -> list[Future]:
        run_task = partial(_run_task, self.threads, is_command_line_style(), function)
        with warnings.catch_warnings():  # Dask suggests `scatter`, but scattered data are lost with their worker
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.map(run_task, *zip(*tasks, strict=True), pure=False, **options)


@contextmanager
def connect_workers(scheduler: str | Client, threads: int | None) -> Iterator[Workers]:
    """Validate the cluster and yield its workers. A client that the caller passed is left open."""
    with ExitStack() as stack:
        client = scheduler if isinstance(scheduler, Client) else stack.enter_context(_connect_client(scheduler))
        if not client.nthreads():
            log_message("The cluster has no workers yet. Waiting for one.")
        _check_worker_processes(client)
        _check_versions(client)
        try:
            yield Workers(client, threads)
        except KilledWorker as error:
            raise InputError("Several workers died while running one task. Give each worker more memory.") from error
        except FutureCancelledError as error:
            raise InputError(f"The cluster cancelled a task: {error.reason}. See the scheduler's log.") from error


def _connect_client(address: object) -> Client:
    if not isinstance(address, str) or not address.strip():  # without an address, Dask would start a local cluster
        raise InputError(
            f"{format_option('scheduler')} must be an address, such as tcp://host:8786, or a Dask client, "
            f"not {address!r}."
        )
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}. {error}") from error


def _check_worker_processes(client: Client) -> None:
    """Reject workers in this process, which would deadlock on the thread pool's lock that the caller holds."""

    def identify_process() -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    if identify_process() in client.run(identify_process, on_error="ignore").values():
        raise InputError("The workers must be separate processes. Start the cluster with processes=True.")


def _check_versions(client: Client) -> None:
    """Reject a version mismatch, which Dask would report only as lost tasks. The scheduler unpickles tasks too."""

    def get_version() -> str:  # a local function is pickled by value, so it runs where fastrater is not installed
        try:
            return metadata.version("fastrater")
        except metadata.PackageNotFoundError:
            return "none"

    local_version = get_version()
    versions = {"the scheduler": client.run_on_scheduler(get_version)} | client.run(get_version, on_error="ignore")
    for node, version in versions.items():
        if version != local_version:
            raise InputError(
                f"This is fastrater {local_version}, and {node} has {version}. "
                "Install the same version there, and restart it."
            )


def _run_task(threads: int | None, command_line_style: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on a worker, with the caller's thread limit and style of option names in error messages."""
    with use_threads(threads), use_single_threaded_blas(), use_command_line_style(command_line_style):
        return function(*arguments)


def _load_remote_value(payload: bytes) -> RemoteValue:
    return RemoteValue(deserialize(payload), len(payload))


def _call_remote_function(function: RemoteValue, task: bytes) -> bytes:
    return serialize(function.value(deserialize(task)))
