"""Settings that an engine offers, with hipDNN's types and constraints."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

from hipgraph.errors import HipgraphError

KnobValue = int | float | str


@dataclass(frozen=True)
class Knob:
    """Its type is that of its default. Ids start with the engine's name and a dot; `global.` is reserved."""

    id: str
    default: KnobValue
    description: str = ""
    _: KW_ONLY
    minimum: float | None = None
    maximum: float | None = None
    step: int = 1  # of an int, counted from the minimum
    choices: tuple[KnobValue, ...] = ()
    max_length: int | None = None  # of a str
    trials: tuple[KnobValue, ...] = ()  # for autotuning to time beside the default; they may change speed alone
    deprecated: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "default", self.checked(self.default))
        object.__setattr__(self, "trials", tuple(map(self.checked, self.trials)))

    @property
    def type(self) -> type[KnobValue]:
        return str if isinstance(self.default, str) else float if isinstance(self.default, float) else int

    @property
    def constraint(self) -> str:
        """The values that it takes, in words."""
        parts = [
            {int: "an int", float: "a float", str: "a str"}[self.type],
            self.choices and f"one of {', '.join(map(repr, self.choices))}",
            self.minimum is not None and f"at least {self.minimum}",
            self.maximum is not None and f"at most {self.maximum}",
            self.step != 1 and f"in steps of {self.step}",
            self.max_length is not None and f"at most {self.max_length} characters long",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def checked(self, value: Any) -> KnobValue:
        """`value` in the knob's type. It raises if that breaks a constraint."""
        if not (isinstance(value, {int: Integral, float: Real, str: str}[self.type]) and self._allows(value)):
            raise HipgraphError(f"knob {self.id!r} must be {self.constraint}; got {value!r}", "INVALID_VALUE")
        return self.type(value)

    def _allows(self, value: Any) -> bool:
        return (
            (not self.choices or value in self.choices)
            and (self.minimum is None or value >= self.minimum)
            and (self.maximum is None or value <= self.maximum)
            and (self.step == 1 or (value - (self.minimum or 0)) % self.step == 0)
            and (self.max_length is None or len(value) <= self.max_length)
        )


WORKSPACE_SIZE_LIMIT = Knob(
    "global.workspace_size_limit", 2**63 - 1, "the most bytes of workspace that a plan may need", minimum=0
)
