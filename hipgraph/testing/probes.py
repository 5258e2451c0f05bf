"""Graphs for the checks that are about how an engine runs, and not about one op."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from hipgraph.testing.cases import ALL
from hipgraph.testing.cases.case import Case, Options
from hipgraph.testing.guard import Fault
from hipgraph.testing.subject import Declined, Subject


def smallest(subject: Subject) -> list[Case]:
    """One graph that the engine takes a part of, cheap to build if possible. Empty if it declines every case."""
    g = Case("smallest")
    g.out(g.relu(g.draw((8, 32))))
    return _first_taken(subject, g, _sampler())


def varied(subject: Subject) -> list[Case]:
    """Likewise, but with several ops if it can be."""
    return _first_taken(subject, _sampler())


def _first_taken(subject: Subject, *wishes: Case) -> list[Case]:
    def taken() -> Iterator[Case]:
        for case in chain(wishes, (make()[0] for make in ALL.values())):
            with suppress(Declined, Fault):  # a fault is reported by the case's own check
                subject.share(case)
                yield case

    return list(islice(taken(), 1))


def lookalikes(_: Subject) -> Iterator[Case]:
    """Graphs of equal dims, each one change away from the first, which then comes again."""
    changes: list[Options] = [{}, {"form": "channels_last"}, {"dtype": "float16"}, {"setting": 1}, {}]
    yield from (_sampler(**change) for change in changes)
    changes = [{"scale": 0.5}, {"form": "tokens"}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"causal": True}]
    yield from (_attention(**change) for change in [{}, *changes, {}])


def _sampler(dtype: str = "float32", form: str = "packed", setting: int = 0) -> Case:
    """Its rows are long enough for vector loads."""
    g = Case("sampler")
    x, other = (g.draw((1, 16, 8, 16), dtype, form) for _ in range(2))
    g.out(g.relu(x, negative_slope=setting / 2))
    g.out(x - other if setting else x + other)
    g.out(g.max_pool(g.draw(x.dim, "uint8", form), 2 + setting, 2, pre_padding=setting))
    g.out(g.conv_fprop(x, g.draw((16, 16, 1, 1), dtype, form)))
    return g


def _attention(dtype: str = "float32", form: str = "packed", scale: float = 0.25, causal: bool = False) -> Case:
    g = Case("attention")
    q, k, v = (g.draw((1, 2, 20, 16), dtype, form) for _ in "qkv")
    g.out(g.sdpa(q, k, v, attn_scale=scale, use_causal_mask=causal)[0])
    return g


def enormous(_: Subject) -> Iterator[Case]:
    """Its last element lies more than 2**31 elements from its first."""
    g, x = Case("enormous"), np.zeros((2049, 1, 1024, 1024), np.float16)
    x[-1, -1, -1, -1] = 7
    g.arrays["x"] = x
    g.out(g.max_pool(g.tensor_like(x, name="x"), 2))
    yield g
