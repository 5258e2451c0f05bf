"""Replacing a file, or a file and its companion, so that a failure or a crash leaves what belongs together."""

import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

Contents = bytes | Callable[[BinaryIO], None]  # or what writes them


def previous(companion: Path) -> Path:
    """Where the old companion waits until the new pair is whole. After a crash, readers find it there."""
    return companion.with_name(f"{companion.name}.previous")


def replace(path: Path, contents: Contents) -> None:
    """It follows a link. A pipe or a device has no old contents to keep, and is simply written to."""
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            return _fill(file, contents)
    target = Path(os.path.realpath(path))
    with _staged(target, contents) as new:
        os.replace(new, target)


def replace_pair(
    path: Path, contents: bytes, companion: Path, companion_contents: bytes | None, belongs: Callable[[Path], bool]
) -> None:
    """The pair changes when `path` does, which is last. With no contents, the companion is removed.

    `belongs` says whether a file that a crash left is the companion of what `path` now holds.
    """
    staging = nullcontext() if companion_contents is None else _staged(companion, companion_contents)
    with _staged(path, contents) as new, staging as new_companion, locked(path.parent, os.O_RDONLY):
        old = previous(companion)
        if os.path.isfile(old) and belongs(old):
            companion.unlink(missing_ok=True)
        elif os.path.isfile(companion):
            os.replace(companion, old)
        try:
            if new_companion:
                os.replace(new_companion, companion)
            os.replace(new, path)
        finally:
            with suppress(OSError):
                if new.exists():  # it failed to take its place
                    companion.unlink(missing_ok=True)
                    os.replace(old, companion)
                else:
                    old.unlink()


@contextmanager
def _staged(target: Path, contents: Contents) -> Iterator[Path]:
    """A file beside `target`, flushed to disk and ready to take its place."""
    if os.path.exists(target) and not target.is_file():
        raise OSError(f"{target.name!r} is not a regular file")
    staged = target.with_name(f".hipgraph-{uuid.uuid4().hex}.tmp")
    try:
        with staged.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, staged)
            _fill(file, contents)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _fill(file: BinaryIO, contents: Contents) -> None:
    if isinstance(contents, bytes):
        file.write(contents)
    else:
        contents(file)


@contextmanager
def locked(path: Path, flags: int) -> Iterator[None]:
    """Opens a file or a folder with `flags`, and keeps other lockers waiting, where the file system allows both."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                held.callback(os.close, handle := os.open(path, flags, 0o666))
                fcntl.flock(handle, fcntl.LOCK_EX)
                held.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # after a fork, closing would not release it
        yield
