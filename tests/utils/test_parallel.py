import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gibleed.exceptions import InputError
from gibleed.utils import workers
from gibleed.utils.parallel import iterate_job_results, limit_to_one_thread, run_jobs
from gibleed.workflows.startup import use_run_workers

BLOCKED_WORKERS_SCRIPT = """
import os, time
from gibleed.utils import parallel, workers

def block(parent_id=os.getpid()):
    if os.getpid() != parent_id:
        print("started", flush=True)
    time.sleep(120)

workers.cpu_count = lambda: 3
parallel.run_jobs([block] * 2)
"""
CHILD_PROCESS_SCRIPT = """
import multiprocessing, os, sys
from gibleed.utils import parallel, workers

workers.cpu_count = lambda: 2

def run_in_child():
    assert workers.start_workers() is None
    print(parallel.run_jobs([int] * 3), flush=True)

if __name__ == "__main__":
    if sys.argv[1] == "fork":
        pool = workers.start_workers()
        if not os.fork():
            run_in_child()
            workers.stop_workers()
            os._exit(0)
        os.wait()
        assert pool.submit(int).result() == 0
    else:
        child = multiprocessing.get_context("spawn").Process(target=run_in_child, daemon=sys.argv[1] == "daemon")
        child.start()
        child.join()
"""


@pytest.fixture
def pool(monkeypatch):
    """One worker that is ready for jobs."""
    monkeypatch.setattr(workers, "cpu_count", lambda: 2)
    pool = workers.start_workers()
    pool.submit(int).result()
    yield pool
    workers.stop_workers()


def run_in_worker(pool, job):
    """Return an iterator of the result of `job`, once a worker has finished it."""
    results = iterate_job_results([job])
    pool.submit(int).exception()
    return results


def test_run_jobs_shares_jobs_with_a_worker_and_keeps_their_order(pool, tmp_path):
    def wait_for_both(index):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return index, os.getpid()

    indices, process_ids = zip(*run_jobs(partial(wait_for_both, index) for index in range(20)), strict=True)
    assert indices == tuple(range(20))
    assert len(set(process_ids)) == 2
    assert os.getpid() in process_ids


def test_run_jobs_gives_the_same_array_layout_in_any_process_and_on_one_core(pool, monkeypatch):
    job = partial(lambda values: (values.strides, values.flags.writeable, values[:, ::2]), np.ones((6, 8)).T[::2])
    *worker_flags, worker_values = next(run_in_worker(pool, job))
    pool.submit(time.sleep, 60)
    *parent_flags, parent_values = run_jobs([job])[0]
    monkeypatch.setattr(workers, "cpu_count", lambda: 1)
    *serial_flags, serial_values = run_jobs([job])[0]
    assert worker_flags == parent_flags == serial_flags
    assert worker_values.strides == parent_values.strides == serial_values.strides


def test_iterate_job_results_reads_a_lazy_iterable_only_a_few_jobs_ahead(pool):
    indices = count()
    results = iterate_job_results(partial(int, index) for index in indices)
    assert list(islice(results, 30)) == list(range(30))
    assert next(indices) < 50


def test_run_jobs_raises_a_workers_input_error(pool):
    def fail():
        raise InputError("The column is empty.", code="column.empty")

    with pytest.raises(InputError) as error:
        next(run_in_worker(pool, fail))
    assert list(error.value.codes) == ["column.empty"]


def test_run_jobs_repeats_the_job_of_a_killed_worker(pool):
    def exit_in_worker(parent_id):
        return "finished" if os.getpid() == parent_id else os._exit(1)

    assert list(run_in_worker(pool, partial(exit_in_worker, os.getpid()))) == ["finished"]
    assert workers.start_workers().submit(os.getpid).result() != os.getpid()


def test_run_jobs_kills_a_busy_worker_after_an_error(pool, tmp_path):
    def block_or_fail(parent_id):
        if os.getpid() != parent_id:
            (tmp_path / "started").touch()
            time.sleep(120)
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_jobs([partial(block_or_fail, os.getpid())] * 3)
    assert not pool.is_usable


def test_use_run_workers_stops_background_jobs_after_an_error(pool):
    with pytest.raises(KeyboardInterrupt), use_run_workers():
        future = pool.submit(time.sleep, 120)
        raise KeyboardInterrupt
    assert future.exception(timeout=60) is not None


@pytest.mark.parametrize("child_kind", ["daemon", "process", *(["fork"] if hasattr(os, "fork") else [])])
def test_run_jobs_starts_no_workers_in_a_child_process(child_kind, tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(CHILD_PROCESS_SCRIPT)
    process = subprocess.run([sys.executable, script_path, child_kind], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout) == (0, "[0, 0, 0]\n"), process.stderr


def test_limit_to_one_thread_lasts_until_overlapping_blocks_end():
    def get_thread_counts():
        return {library["num_threads"] for library in threadpool_info()}

    with threadpool_limits(2):
        initial_counts = get_thread_counts()
        with ExitStack() as second_block:
            with limit_to_one_thread():
                second_block.enter_context(limit_to_one_thread())
            assert get_thread_counts() == {1}
        assert get_thread_counts() == initial_counts


def test_workers_ignore_sigint_and_start_no_workers(pool):
    handler = signal.getsignal(signal.SIGINT)
    assert pool.submit(signal.getsignal, signal.SIGINT).result() == signal.SIG_IGN != handler
    assert pool.submit(workers.start_workers).result() is None


@pytest.mark.parametrize("stop", [subprocess.Popen.terminate, subprocess.Popen.kill])
def test_run_jobs_workers_exit_with_their_parent(stop):
    process = subprocess.Popen(
        [sys.executable, "-c", BLOCKED_WORKERS_SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    assert b"started" in process.stdout.readline()
    stop(process)
    # Busy and idle workers inherit the pipes, so these reach end of file only when all have exited.
    _, error_output = process.communicate(timeout=60)
    assert not error_output
