"""What a user asks of one compilation, and what they are told about it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from hipgraph.errors import HipgraphError

_TYPES = {"engine": (str, list, tuple, type(None)), "autotune": (bool,), "freezing": (bool,)}


class FallbackWarning(UserWarning):
    """Some ops of a compiled model run in PyTorch."""


@dataclass(frozen=True)
class Options:
    engine: str | Sequence[str] | None = None
    autotune: bool = False
    freezing: bool = False
    _reported: set[str] = field(default_factory=set)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        for name, value in given.items():
            if name not in _TYPES:
                raise HipgraphError(f"unknown option {name!r}; choose from {', '.join(_TYPES)}", "INVALID_VALUE")
            if not isinstance(value, _TYPES[name]):
                raise HipgraphError(
                    f"option {name!r} takes a {_TYPES[name][0].__name__}, got {value!r}", "INVALID_VALUE"
                )
        return cls(**given)

    def report(self, reasons: Mapping[str, str]) -> None:
        """Warns about the ops that stay in PyTorch, unless another shape or direction has already named them."""
        if new := sorted(reasons.keys() - self._reported):
            self._reported.update(new)
            listing = ", ".join(f"{op} ({reasons[op]})" if reasons[op] else op for op in new)
            warnings.warn(f"hipgraph leaves these ops to PyTorch: {listing}", FallbackWarning, stacklevel=2)
