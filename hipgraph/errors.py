"""The errors that hipgraph raises. Each carries hipDNN's status name."""


def printable(text: str, kept: str = "") -> str:
    """`text` with its control characters spelt out, but for those `kept`. Names come from other people's files."""
    if text.isprintable():
        return text
    return text.translate({ord(c): ascii(c)[1:-1] for c in set(text) if not c.isprintable() and c not in kept})


def reason(error: Exception) -> str:
    """What went wrong, without the number and the path that an OSError adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class HipgraphError(Exception):
    """The base of every error that hipgraph raises."""

    status = "INTERNAL_ERROR"

    def __init__(self, message: str, status: str | None = None) -> None:
        super().__init__(printable(message, "\n"))
        if status is not None:
            self.status = status


class InvalidGraphError(HipgraphError):
    """The graph breaks a rule."""

    status = "INVALID_VALUE"


class NotSupportedError(HipgraphError):
    """The request is valid, but no allowed engine or device can serve it."""

    status = "GRAPH_NOT_SUPPORTED"


class FormatError(HipgraphError):
    """A file or buffer is not a readable graph, or a graph cannot be written."""

    status = "BAD_PARAM"


class ExecutionError(HipgraphError):
    """A plan was given the wrong arguments, or its device failed."""

    status = "EXECUTION_FAILED"
