"""Starting the workers of a run. This module imports no numerical library, so a command can call it first."""

from collections.abc import Iterator
from contextlib import contextmanager

from gibleed.utils.workers import start_workers, stop_workers

_WORKER_MODULES = (
    "gibleed.analysis.pipelines",
    "gibleed.methods.algorithms.clinical",
    "gibleed.report.renderers.figures.png",
)


def start_run_workers() -> None:
    """Start the workers, which import what their jobs need while this process imports and reads."""
    start_workers(*_WORKER_MODULES)


@contextmanager
def use_run_workers() -> Iterator[None]:
    """Start the workers, and kill them after an error or Ctrl+C, since they may still have background jobs."""
    start_run_workers()
    try:
        yield
    except BaseException:
        stop_workers()
        raise
