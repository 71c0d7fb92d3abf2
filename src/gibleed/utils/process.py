"""Settings for the processes that gibleed owns: a command, a workbench run or a worker, but never a user's program."""

import atexit
import gc
import os

# Work is shared between processes, and a native library's idle threads would compete with them.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")
# Allocations between garbage collections. At Python 3.11's default of 700, collection takes a fifth of the imports.
_GC_THRESHOLD = 100_000


def configure_process() -> None:
    """Make this process start and exit sooner. Call it before NumPy is imported."""
    os.environ.update(_SINGLE_THREAD_ENVIRONMENT)
    gc.set_threshold(_GC_THRESHOLD)
    # The collection at exit skips frozen objects.
    atexit.register(gc.freeze)
