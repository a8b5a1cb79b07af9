"""Parallel execution: thread limits for Numba and BLAS, thread pools, and detection of forked processes.

Independent tasks, such as chains or folds, go through `distribute_tasks`, and run on a cluster if one is active.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numba

from fastrater.errors import InputError, format_option

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_NUMBA_POOL_LOCK = threading.RLock()  # Numba's workqueue layer aborts when two Python threads enter it


@contextmanager
def use_threads(threads: int | None = None) -> Iterator[int]:
    """Lock Numba's thread pool, limit it to at most `threads`, and yield the resulting thread count.

    Every parallel kernel must be called within this context.
    """
    if threads is not None and threads < 1:
        raise InputError(f"{format_option('threads')} must be at least 1, not {threads}.")
    check_not_forked()
    with _NUMBA_POOL_LOCK:
        previous_count = numba.get_num_threads()  # also starts the pool, without which a cached kernel can crash
        thread_count = previous_count if threads is None else min(threads, previous_count)
        numba.set_num_threads(thread_count)
        try:
            yield thread_count
        finally:
            numba.set_num_threads(previous_count)


def use_single_threaded_blas() -> AbstractContextManager[object]:
    """Limit BLAS to one thread within the context. Idle BLAS threads spin, and would compete with the kernels."""
    return _get_threadpool_controller().limit(limits=1, user_api="blas")


@functools.cache
def _get_threadpool_controller() -> ThreadpoolController:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def map_with_thread_budget[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], threads: int, threads_per_task: int
) -> list[Result]:
    """Run tasks concurrently, with `threads` divided among them. The caller must not hold the lock on Numba's pool."""
    if threads < 2 * threads_per_task:
        with use_threads(threads):
            return [function(task) for task in tasks]
    with ThreadPoolExecutor(
        threads // threads_per_task, initializer=numba.set_num_threads, initargs=(threads_per_task,)
    ) as pool:
        return list(pool.map(function, tasks))


def map_threads[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> list[Result]:
    """Map a serial function that releases the GIL (NumPy, serial kernels) over `tasks`, on the active threads.

    The calling thread runs tasks too and never waits for a free pool thread, so calls may be nested.
    """
    queue = deque(enumerate(tasks))
    thread_count = numba.get_num_threads()
    if min(thread_count, len(queue)) <= 1:
        return [function(task) for _, task in queue]
    results: list[Any] = [None] * len(queue)
    errors: dict[int, Exception] = {}

    def drain_queue() -> None:
        numba.set_num_threads(thread_count)
        with suppress(IndexError):  # the queue is empty
            while not errors:
                index, task = queue.popleft()
                try:
                    results[index] = function(task)
                except Exception as error:
                    errors[index] = error

    futures = [_get_thread_pool().submit(drain_queue) for _ in range(min(thread_count, len(queue)) - 1)]
    try:
        drain_queue()
    finally:
        queue.clear()
        wait([future for future in futures if not future.cancel()])
    if errors:
        raise errors[min(errors)]  # the one that serial execution would raise
    return results


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    """Return a persistent pool, since a new thread is slow to start and has a cold allocator."""
    return ThreadPoolExecutor(max(numba.config.NUMBA_NUM_THREADS - 1, 1), "fastrater")


def check_not_forked() -> None:
    """Raise InputError in a process that was forked after fastrater had run in its parent.

    The thread pools of Polars and OpenMP do not survive a fork, so the child would deadlock or be killed.
    """
    if _get_initial_pid() != os.getpid():
        raise InputError(
            "This process was forked after fastrater had run in its parent, and its threads did not survive that. "
            'Start the workers with multiprocessing.get_context("spawn"), or use threads.'
        )


@functools.cache
def _get_initial_pid() -> int:
    """Return the id of the process that first called this. A forked child inherits the cached value."""
    return os.getpid()


class Executor(Protocol):
    """Runs tasks in other processes."""

    def upload(self, value: object) -> Any:
        """Send `value` to the workers, and return a handle to it."""

    def map(self, function: Any, tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield the result of an uploaded function for each task, in order."""


_ACTIVE_EXECUTOR: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextmanager
def use_executor(executor: Executor) -> Iterator[None]:
    """Run distributed tasks on `executor` within the context."""
    token = _ACTIVE_EXECUTOR.set(executor)
    try:
        yield
    finally:
        _ACTIVE_EXECUTOR.reset(token)


def is_cluster_active() -> bool:
    """Return whether distributed tasks currently run on a cluster."""
    return _ACTIVE_EXECUTOR.get() is not None


def distribute_tasks[Task, Result](
    function: Callable[[Task], Result], local_map: Callable[..., Any] = map
) -> Callable[[Iterable[Task]], Iterable[Result]]:
    """Return a function that maps independent tasks to their results, in order.

    Args:
        function: it is uploaded once, with everything it references. It must have no side effects, since a cluster may
            run a task twice.
        local_map: called as `local_map(function, tasks)` if no cluster is active.
    """
    executor = _ACTIVE_EXECUTOR.get()
    if executor is None:
        return partial(local_map, function)
    return partial(executor.map, executor.upload(function))
