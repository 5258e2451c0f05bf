"""Replacing a file and its companion so that a failure, or a crash, leaves a pair that belongs together."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path


def previous(companion: Path) -> Path:
    """Where the old companion waits until the new pair is whole. After a crash, readers find it there."""
    return companion.with_name(f"{companion.name}.previous")


def replace_pair(path: Path, contents: bytes, companion: Path, companion_contents: bytes | None) -> None:
    """The pair changes when `path` does, which is last. With no contents, the companion is removed."""
    staging = nullcontext() if companion_contents is None else _staged(companion, companion_contents)
    with _staged(path, contents) as new, staging as new_companion:
        if os.path.isfile(companion):
            os.replace(companion, previous(companion))
        try:
            if new_companion:
                os.replace(new_companion, companion)
            os.replace(new, path)
        finally:
            with suppress(OSError):
                if new.exists():  # it failed to take its place
                    companion.unlink(missing_ok=True)
                    os.replace(previous(companion), companion)
                else:
                    previous(companion).unlink()


@contextmanager
def _staged(target: Path, contents: bytes) -> Iterator[Path]:
    """A file beside `target`, flushed to disk and ready to take its place."""
    if target.exists() and not target.is_file():
        raise OSError(f"{target.name!r} is not a regular file")
    staged = target.with_name(f".hipgraph-{uuid.uuid4().hex}.tmp")
    try:
        with staged.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, staged)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        yield staged
    finally:
        staged.unlink(missing_ok=True)
