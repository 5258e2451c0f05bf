"""The disk cache of kernels and tunings. A damaged entry is rebuilt, and an unwritable folder costs only time."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 2**30
_DIGIT = "[0-9a-f]"
_SHARDS = 256  # folders, by the first byte of the key; each is trimmed on its own, so no write scans the whole


def cache_folder() -> Path:
    return Path(os.environ.get("HIPGRAPH_CACHE_DIR") or platformdirs.user_cache_dir("hipgraph")) / "kernels"


def entries() -> Iterable[Path]:
    """By the form of their names, since the folder is the user's choice and may hold other files."""
    return cache_folder().glob(f"{_DIGIT * 2}/{_DIGIT * 62}")


def cached(key: Iterable[object], make: Callable[[], bytes]) -> bytes:
    """What `make` returns. `key` must hold all that it depends on: source, options, compiler and device."""
    name = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()
    path = cache_folder() / name[:2] / name[2:]
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            with suppress(OSError):
                path.touch()
            return entry[32:]
    content = make()
    with suppress(OSError):
        _write(path, hashlib.sha256(content).digest() + content)
    return content


def _write(path: Path, entry: bytes) -> None:
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(entry)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    total = 0
    for other in sorted(os.scandir(path.parent), key=lambda other: -other.stat().st_mtime):
        total += other.stat().st_size
        if total > MAX_BYTES // _SHARDS and other.name != path.name:
            os.unlink(other)
