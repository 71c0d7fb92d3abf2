"""The child process of one run: `python -m gibleed.workbench.job_process`.

It imports the workflows, and only then reads the run's directory from standard input, so the workbench can start it
before the run is requested. If the input is empty, no run was requested.
"""

import os
import sys
from pathlib import Path

from gibleed.utils.process import configure_process
from gibleed.utils.workers import stop_workers
from gibleed.workflows.startup import start_run_workers


def main() -> None:
    """Prepare for a run, and execute the one that standard input names."""
    os.umask(0o077)
    configure_process()
    start_run_workers()
    from gibleed.workbench.job import execute_run

    try:
        if path_bytes := sys.stdin.buffer.read():
            execute_run(Path(os.fsdecode(path_bytes)))
    finally:
        stop_workers()


if __name__ == "__main__":
    main()
