"""Attributes that are computed at first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
fill_in = object.__setattr__  # sets a lazy attribute, even of a frozen instance


class lazy(Generic[T]):
    """`cached_property` without the lock that makes it slow in Python 3.11. Two threads may both compute it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        fill_in(instance, self._name, value := self._compute(instance))
        return value
