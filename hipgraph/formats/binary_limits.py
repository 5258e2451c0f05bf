"""Holds a FlatBuffer to the limits before any of it is decoded, which for a large one would take many seconds.

It visits all the tables of a kind at once. What lies outside the buffer is left for the reader to report.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import FormatError
from hipgraph.formats import limits, tables
from hipgraph.formats.schema import Blob, Number, Table, Union, Vector, located

Positions = NDArray[np.int64]

_BATCH = 2**14  # tables, so that the work stays in the cache


def check(buffer: bytes, root: Table) -> None:
    survey = _Survey(buffer)
    survey.tables(root, survey.follow(np.zeros(1, np.int64)))


class _Survey:
    def __init__(self, buffer: bytes) -> None:
        self.size, self.decoded = len(buffer), 0
        self.views = {code: np.frombuffer(buffer, code, self.size // int(code[2])) for code in ("<u1", "<u2", "<u4")}

    def at(self, code: str, positions: Positions) -> NDArray[Any]:
        view = self.views[code]
        return view.take(positions >> view.itemsize // 2, mode="clip")

    def follow(self, positions: Positions) -> Positions:
        return positions + self.at("<u4", positions).astype(np.int64)

    def charge(self, size: int) -> None:
        self.decoded += size
        limits.check_decoded_size(self.decoded, self.size)

    def tables(self, table: Table, starts: Positions) -> None:
        self.charge(limits.OBJECT_COST * len(starts))
        vtables = starts - self.at("<u4", starts).view("<i4")
        ends = vtables + self.at("<u2", vtables)
        is_whole = (vtables >= 0) & (np.maximum(starts + 4, ends) <= self.size)

        def stored(slot: int) -> NDArray[Any]:
            entries = vtables + (4 + 2 * slot)
            return np.where(is_whole & (entries < ends), self.at("<u2", entries), 0)

        for field, slot in table.slots.items():
            kind = field.type
            if not isinstance(kind, Blob | Vector | Union) or kind is tables.TENSOR_VALUE:
                continue
            offsets = stored(slot)
            targets = self.follow((starts + offsets)[offsets > 0])
            try:
                if isinstance(kind, Union):
                    self.members(kind, self.at("<u1", (starts + stored(slot - 1))[offsets > 0]), targets)
                elif len(targets):
                    self.sequences(kind, targets)
            except FormatError as error:
                raise located(field.name, error) from None

    def members(self, union: Union, tags: NDArray[Any], starts: Positions) -> None:
        for member, tag, count in zip(union.members, union.tags.values(), np.bincount(tags)[1:], strict=False):
            if count and isinstance(member, Table):
                self.tables(member, starts[tags == tag])

    def sequences(self, kind: Blob | Vector, starts: Positions) -> None:
        width = 1 if isinstance(kind, Blob) else kind.item.packing.size if isinstance(kind.item, Number) else 4
        lengths = self.at("<u4", starts).astype(np.int64)
        lengths[starts + width * lengths > self.size - 4] = 0
        self.charge(int(lengths.sum()) * (limits.OBJECT_COST if kind is tables.UIDS else width))
        if isinstance(kind, Vector):
            kind.check_length(int(lengths.max()))
        if isinstance(kind, Vector) and isinstance(kind.item, Table):
            (start,), (length,) = starts, lengths  # only the root has lists of tables
            for first in range(0, length, _BATCH):
                entries = np.arange(first, min(first + _BATCH, length))
                self.tables(kind.item, self.follow(start + 4 + 4 * entries))
