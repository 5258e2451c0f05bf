"""Guards against the caches that PoCL and pyopencl keep for themselves."""

import os
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl as cl
import pyopencl.invoker  # it reads the switch below when it is imported

if sys.platform != "win32":
    import fcntl

_LOCKS = 256
_switching = threading.Lock()


@contextmanager
def alone_in_pocl(source: str) -> Iterator[None]:
    """Keeps other processes from building or loading `source`.

    PoCL deletes a file of its cache before it writes it again. A binary that another process reads out meanwhile lacks
    that file, and loading it aborts.
    """
    folder = Path(os.environ.get("POCL_CACHE_DIR") or platformdirs.user_cache_dir("pocl")) / "hipgraph-locks"
    with ExitStack() as held:
        if sys.platform != "win32":
            with suppress(OSError):  # PoCL cannot write there either
                folder.mkdir(parents=True, exist_ok=True)
                file = held.enter_context((folder / str(zlib.crc32(source.encode()) % _LOCKS)).open("a"))
                fcntl.flock(file, fcntl.LOCK_EX)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child may keep the file open
        yield


def kernel_of(program: Any, name: str) -> Any:
    """pyopencl would unpickle the code that sets a kernel's arguments, and its public switch is for a whole process."""
    switches = vars(cl)
    with _switching:
        before, switches["_PYOPENCL_NO_CACHE"] = switches.get("_PYOPENCL_NO_CACHE"), True
        try:
            return cl.Kernel(program, name)
        finally:
            switches["_PYOPENCL_NO_CACHE"] = before
