"""Guards against the caches that PoCL and pyopencl keep for themselves."""

import os
import threading
import zlib
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import platformdirs
import pyopencl as cl
import pyopencl.invoker

from hipgraph.plugin.parallel import locked

_LOCKS = 256


def alone_in_pocl(source: str) -> AbstractContextManager[None]:
    """Keeps other processes from building or loading `source`.

    PoCL deletes a file of its cache before it writes it again. A binary that another process reads out meanwhile lacks
    that file, and loading it aborts.
    """
    folder = Path(os.environ.get("POCL_CACHE_DIR") or platformdirs.user_cache_dir("pocl")) / "hipgraph-locks"
    with suppress(OSError):  # PoCL cannot write there either
        folder.mkdir(parents=True, exist_ok=True)
    return locked(folder / str(zlib.crc32(source.encode()) % _LOCKS), os.O_WRONLY | os.O_CREAT)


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
