"""All that the command prints goes through here, since names come from other people's files."""

import sys
from typing import TextIO

from hipgraph.errors import printable


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints `text` with control characters, and any that the stream cannot encode, spelt out."""
    stream = stream or sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"  # a closed stream is None
    print(printable(text, "\n").encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
