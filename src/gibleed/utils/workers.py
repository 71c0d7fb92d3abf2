"""The worker processes: starting them early, passing them calls, and making sure that they end."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from loky import ProcessPoolExecutor, cpu_count
from loky.process_executor import ShutdownExecutorError

from gibleed.utils.process import configure_process

# The calling process is one of these. Each holds its own copy of the libraries and of a job's rows.
MAX_PROCESS_COUNT = 6
IDLE_TIMEOUT_SECONDS = 300
# loky would take a large cohort for a memory leak, and restart the worker with a warning.
_WORKER_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


class WorkerPool:
    """Worker processes, with a queue from which a call can be withdrawn until a worker is free for it.

    A process pool hands calls over in advance, so each worker has a thread that passes it one call at a time.
    """

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.is_usable = True
        self._threads = ThreadPoolExecutor(worker_count, thread_name_prefix="gibleed-worker")
        with _silence_resource_tracker():
            self._processes = ProcessPoolExecutor(
                worker_count,
                timeout=IDLE_TIMEOUT_SECONDS,
                initializer=_initialize_worker,
                initargs=(_get_liveness_pipe()[0],),
                env=_WORKER_ENVIRONMENT,
            )
        # The first call starts the processes.
        with _ignore_interrupts():
            self._processes.submit(int)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Queue a call. Its future raises BrokenExecutor if the worker was killed, or the pool has been stopped."""
        return self._threads.submit(self._call_in_worker, function, *arguments)

    def stop(self) -> None:
        """Kill the workers, without waiting for their calls."""
        self.is_usable = False
        self._processes.shutdown(kill_workers=True)

    def _call_in_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._processes.submit(function, *arguments).result()
        except (BrokenExecutor, ShutdownExecutorError) as error:
            self.is_usable = False
            raise BrokenExecutor from error


_pool: WorkerPool | None = None
_pool_lock = threading.Lock()
_is_forked = False


def start_workers(*module_names: str) -> WorkerPool | None:
    """Return the pool, which has a worker for each core but one, or None on a single core or in a child process.

    A new pool's workers import `module_names` in the background, and take no other call until they have.
    """
    global _pool
    worker_count = min(cpu_count(), MAX_PROCESS_COUNT) - 1
    # A child of multiprocessing or joblib already shares the cores. If it is daemonic it cannot start processes, and
    # otherwise its exit would wait for theirs.
    if not worker_count or _is_forked or multiprocessing.parent_process() is not None:
        return None
    with _pool_lock:
        if _pool is None or not _pool.is_usable:
            _pool = WorkerPool(worker_count)
            for _ in range(worker_count):
                _pool.submit(_import_modules, module_names)
        return _pool


def stop_workers() -> None:
    """Kill the workers, if there are any. The next call of `start_workers` starts new ones."""
    if _pool is not None and not _is_forked:
        _pool.stop()


def _import_modules(module_names: Sequence[str]) -> None:
    for module_name in module_names:
        import_module(module_name)
    # Garbage collection need not examine the modules' objects again.
    gc.freeze()


@cache
def _get_liveness_pipe() -> tuple[Connection, Connection]:
    """Return the read and write ends of a pipe. This process alone holds the write end, and never writes to it."""
    read_end, write_end = multiprocessing.Pipe(duplex=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(_detach_from_pool, write_end))
    return read_end, write_end


def _detach_from_pool(write_end: Connection) -> None:
    """Keep a forked child from using its parent's pool, whose threads it lacks, or from keeping the workers alive."""
    global _is_forked
    _is_forked = True
    write_end.close()


def _initialize_worker(read_end: Connection) -> None:
    """Make this worker ignore Ctrl+C, and exit as soon as its parent does, even if the parent gets SIGKILL."""

    def exit_on_end_of_file() -> None:
        with suppress(EOFError, OSError):
            read_end.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_process()
    threading.Thread(target=exit_on_end_of_file, name="parent-watchdog", daemon=True).start()


@contextmanager
def _silence_resource_tracker() -> Iterator[None]:
    """Make a resource tracker started meanwhile remove a killed parent's semaphores without warning of a leak.

    The tracker is a separate interpreter, which gets `sys.warnoptions` as its -W options.
    """
    warning_option = "ignore:resource_tracker:UserWarning"
    sys.warnoptions.append(warning_option)
    try:
        yield
    finally:
        sys.warnoptions.remove(warning_option)


@contextmanager
def _ignore_interrupts() -> Iterator[None]:
    """Ignore SIGINT. Workers started meanwhile inherit this, so Ctrl+C reaches only their parent, which stops them."""
    handler = signal.getsignal(signal.SIGINT)
    with ExitStack() as exit_stack:
        if handler is not None and threading.current_thread() is threading.main_thread():
            exit_stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        yield
