"""Sharing independent jobs between this process and its workers, and reporting a workflow's progress."""

import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import BrokenExecutor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import cloudpickle
from threadpoolctl import ThreadpoolController

from gibleed.utils.arrays import retain_freed_memory
from gibleed.utils.workers import WorkerPool, start_workers

JobResult = TypeVar("JobResult")
# Called with the name of a stage, the number of its steps that are complete, and their total number.
ProgressCallback = Callable[[str, int, int], None]
# How far a lazy iterable of jobs is read ahead, for each process.
_LOOKAHEAD_JOB_COUNT = 4
# While this process runs a job, the threads that feed the workers wait this long for each turn. The default is 5 ms.
_SWITCH_INTERVAL_SECONDS = 0.0002


class _Pickle(NamedTuple):
    """A pickled value. Its contiguous arrays are in `buffers`, and are copied only if they go to another process."""

    data: bytes
    buffers: list[pickle.PickleBuffer]

    @classmethod
    def from_value(cls, value: Any) -> "_Pickle":
        buffers: list[pickle.PickleBuffer] = []
        return cls(cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append), buffers)

    def to_value(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)


class _SharedSetting:
    """A change to a setting of the whole process, which is undone only when the last thread that needs it is done."""

    def __init__(self, change_setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change_setting = change_setting
        self._changes = ExitStack()
        self._lock = threading.Lock()
        self._user_count = 0

    @contextmanager
    def apply(self) -> Iterator[None]:
        with self._lock:
            self._changes.enter_context(self._change_setting())
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._changes.close()


class _QueuedJob(Generic[JobResult]):
    """A job that a worker runs, unless this process takes it first."""

    def __init__(self, pool: WorkerPool, job: Callable[[], JobResult]) -> None:
        self._job = _Pickle.from_value(job)
        self.future: Future[_Pickle] = pool.submit(_run_pickled, self._job)

    def run_if_waiting(self) -> bool:
        """Run the job in this process, unless it has been started. Return whether it was run."""
        if not self.future.cancel():
            return False
        self.future = Future()
        self.future.set_result(_run_pickled(self._job))
        return True

    def get_result(self) -> JobResult:
        """Wait for the result. If the worker was killed, as for lack of memory, run the job in this process."""
        try:
            return self.future.result().to_value()
        except BrokenExecutor:
            return _run_pickled(self._job).to_value()


def iterate_job_results(jobs: Iterable[Callable[[], JobResult]]) -> Iterator[JobResult]:
    """Start `jobs` in the background, and return an iterator of their results, in order.

    While it waits for a result, the iterator runs jobs that no worker has started, so list the longest jobs first. A
    lazy iterable is read only a few jobs ahead of the results.
    """
    pool = start_workers()
    if pool is None:
        return (_run_pickled(_Pickle.from_value(job)).to_value() for job in jobs)
    new_jobs = (_QueuedJob(pool, job) for job in jobs)
    lookahead = None if isinstance(jobs, Sized) else _LOOKAHEAD_JOB_COUNT * (pool.worker_count + 1)
    return _collect_results(pool, deque(islice(new_jobs, lookahead)), new_jobs)


def run_jobs(jobs: Iterable[Callable[[], JobResult]]) -> list[JobResult]:
    """Run `jobs` in parallel, and return their results in order."""
    return list(iterate_job_results(list(jobs)))


def _collect_results(
    pool: WorkerPool, queued_jobs: deque[_QueuedJob[JobResult]], new_jobs: Iterator[_QueuedJob[JobResult]]
) -> Iterator[JobResult]:
    try:
        while queued_jobs:
            with _SHORT_SWITCH_INTERVAL.apply():
                while not queued_jobs[0].future.done() and any(job.run_if_waiting() for job in queued_jobs):
                    pass
            result = queued_jobs[0].get_result()
            queued_jobs.popleft()
            queued_jobs.extend(islice(new_jobs, 1))
            yield result
    finally:
        # After an error or Ctrl+C, no job may go on running.
        if [job for job in queued_jobs if not job.future.cancel() and job.future.running()]:
            pool.stop()


@contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(previous_interval)


def _run_pickled(job: _Pickle) -> _Pickle:
    """Run `job` on one thread.

    A job and its result are pickled even within one process. Pickling can change an array's layout, and so the order of
    summation, which must not depend on the number of cores or on which process happened to be free.
    """
    function = job.to_value()
    retain_freed_memory()
    with limit_to_one_thread():
        return _Pickle.from_value(function())


def limit_to_one_thread() -> AbstractContextManager[None]:
    """Give native libraries one thread, so that the order of summation does not depend on the number of cores."""
    return _SINGLE_THREAD_LIMIT.apply()


@lru_cache(maxsize=1)
def _get_threadpool_controller(_module_count: int) -> ThreadpoolController:
    """Find the loaded native libraries. That takes milliseconds, so it is repeated only after an import."""
    return ThreadpoolController()


_SHORT_SWITCH_INTERVAL = _SharedSetting(_shorten_switch_interval)
_SINGLE_THREAD_LIMIT = _SharedSetting(lambda: _get_threadpool_controller(len(sys.modules)).limit(limits=1))


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Do nothing. This is the default callback, since the Python API prints nothing."""
