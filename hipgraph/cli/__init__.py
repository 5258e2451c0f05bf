"""The `hipgraph` command. It exits with 0, with 1 when results differ, and with 2 on any error."""

import os
import sys
import warnings
from collections.abc import Sequence

from hipgraph.cli.parser import parse
from hipgraph.cli.terminal import say
from hipgraph.errors import HipgraphError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"hipgraph: warning: {message}", sys.stderr)
            return int(args.command(args) or 0)
    except HipgraphError as error:
        say(f"hipgraph: error: {error}", sys.stderr)
    except MemoryError as error:
        say(f"hipgraph: error: out of memory. {error}", sys.stderr)
    except OSError as error:  # from standard output, since each file's own errors are FormatErrors
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        if isinstance(error, BrokenPipeError):
            return 141
        say(f"hipgraph: error: {error}", sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2
