"""Enums that users may spell as strings."""

from enum import Enum
from typing import Self

from hipgraph.errors import InvalidGraphError


class Choice(Enum):
    """An enum whose values are the numbers in hipDNN's files. hipDNN's "unset" is None."""

    __hash__ = object.__hash__  # Enum's own runs in Python, and members are keys everywhere

    @classmethod
    def parse(cls, choice: "Self | str") -> Self:
        if isinstance(choice, cls):
            return choice
        if isinstance(choice, str) and choice.upper() in cls.__members__:
            return cls[choice.upper()]
        names = ", ".join(str(member) for member in cls)
        raise InvalidGraphError(f"{choice!r} is not a {cls.__name__}; choose from {names}")

    def __str__(self) -> str:
        return self.name.lower()
