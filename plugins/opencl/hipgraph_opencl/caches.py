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
import pyopencl.invoker

if sys.platform != "win32":
    import fcntl

_LOCKS = 256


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


class _Invokers(dict[Any, Any]):
    """The code that sets a kernel's arguments, by its name and their number. Making it anew leaks its source."""

    def store_if_not_present(self, key: Any, value: Any) -> None:
        self.setdefault(key, value)


_invokers, _switching = _Invokers(), threading.Lock()


def kernel_of(program: Any, name: str) -> Any:
    """pyopencl would unpickle its invoker from a cache on disk, and has only a switch for the whole process."""
    settings = vars(pyopencl.invoker)
    with _switching:
        on_disk, settings["invoker_cache"] = settings.get("invoker_cache"), _invokers
        try:
            return cl.Kernel(program, name)
        finally:
            settings["invoker_cache"] = on_disk
