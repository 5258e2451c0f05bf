"""The errors that hipgraph raises. Each carries hipDNN's status name."""


class HipgraphError(Exception):
    """The base of every error that hipgraph raises."""

    status = "INTERNAL_ERROR"

    def __init__(self, message: str, status: str | None = None) -> None:
        super().__init__(message)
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
