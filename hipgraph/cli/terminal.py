"""All that the command prints goes through here, since names come from other people's files."""

import sys
from typing import TextIO


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints `text` with control characters, and any that the stream cannot encode, spelt out."""
    stream = stream or sys.stdout
    plain = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = stream.encoding or "utf-8"
    print(plain.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
