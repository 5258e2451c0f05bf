"""A cache of bounded size."""

from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Recent(dict[Hashable, V], Generic[V]):
    """A dict that forgets its oldest entry when it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def keep(self, key: Hashable, value: V) -> V:
        self[key] = value
        if len(self) > self._capacity:
            del self[next(iter(self))]
        return value
