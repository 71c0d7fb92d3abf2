"""Timers for calls and commands."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def format_measurement(seconds, peak_bytes):
    return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 20 else 0}f} s, {peak_bytes / 1e9:.1f} GB"


def time_call(function, *arguments):
    """Return the wall-clock seconds of `function(*arguments)`."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_command(*arguments):
    """Run `gibleed` with `arguments`, as `time_process` does."""
    return time_process([sys.executable, "-m", "gibleed", *arguments])


def time_process(arguments, environment=None):
    """Run the command line `arguments`, and return its wall-clock seconds and peak memory in bytes.

    Memory is summed over the command and its workers, so shared libraries are counted more than once.
    """
    start = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, env=environment)
    exit_code = None
    while exit_code is None:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
        with suppress(psutil.TimeoutExpired):
            exit_code = process.wait(0.1)
    # `monitor` exits with 3 for an alarm.
    if exit_code not in (0, 3):
        raise subprocess.CalledProcessError(exit_code, arguments)
    return time.perf_counter() - start, peak_bytes
