"""Holds JSON to the limits before it is parsed, which can take seconds and 25 times its size in memory.

It looks only at quotes, brackets and commas. Bad syntax is left for the parser to report.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import FormatError
from hipgraph.formats import limits
from hipgraph.formats.schema import Table, Union, Vector, located

_CHUNK = 2**18  # bytes, so that the work stays in the cache
_LONGEST_KEY = 32


def check(text: bytes, table: Table | None) -> None:
    """`text` is UTF-8. A list is held to the limit of the field with its key, in `table` or any table within it."""
    if len(text) < 1024 and text.count(b"[") + text.count(b"{") <= limits.NESTING:
        return  # as most payloads are; the reader checks such short lists
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    vectors = _vectors(table) if table else {}
    for quote, length in _long_lists(text):
        key = text[max(quote - _LONGEST_KEY, 0) : quote].rpartition(b'"')[2]
        if key in vectors:
            try:
                vectors[key].check_length(length)
            except FormatError as error:
                raise located(key.decode(), error) from None


def _long_lists(text: bytes) -> Iterator[tuple[int, int]]:
    """For each list of more than RANK entries, where the last quote before it is, and its length."""
    # The brackets that are still open, with their commas so far, are carried into the next chunk.
    places, commas, opened = np.zeros(0, np.int64), np.zeros(0, np.int64), 0
    for start, chars, is_outside in _chunks(text):
        folded = chars | 32  # makes [ and ] into { and }
        found = np.flatnonzero(((folded == ord("{")) | (folded == ord("}"))) & is_outside)
        before = np.flatnonzero((chars == ord(",")) & is_outside).searchsorted(np.append(found, len(chars)))
        commas[-1:] += before[0]
        is_opening = np.append(np.ones(len(places), bool), folded[found] == ord("{"))
        opened += int(is_opening[len(places) :].sum())
        places, commas = np.append(places, start + found), np.append(commas, np.diff(before))
        depths = np.where(is_opening, 1, -1).cumsum()  # just after each bracket
        if depths.max(initial=0) > limits.NESTING:
            raise FormatError(f"it is nested too deeply, past the limit of {limits.NESTING}")
        limits.check_decoded_size(limits.OBJECT_COST * opened, len(text))
        if depths.min(initial=0) < 0:
            return  # the parser stops here too
        # Among the brackets that lead to one depth, each opening is followed by the ends of its own children.
        order = depths.astype(np.uint8).argsort(kind="stable")
        heads = np.flatnonzero(is_opening[order])
        places, commas, levels = places[order[heads]], np.add.reduceat(commas[order], heads), depths[order[heads]]
        is_open = (levels != np.append(levels[1:], 0)) & (levels <= depths[-1:].sum())
        is_long = (commas >= limits.RANK) & (~is_open | (start + len(chars) == len(text)))
        for place, count in zip(places[is_long].tolist(), commas[is_long].tolist(), strict=True):
            if text[place] == ord("["):
                yield text.rfind(b'"', max(place - 256, 0), place), count + 1
        places, commas = places[is_open], commas[is_open]


def _chunks(text: bytes) -> Iterator[tuple[int, NDArray[np.uint8], NDArray[Any]]]:
    """Each chunk's start, its characters, and which of them are outside strings: after an even number of quotes."""
    carry = np.zeros(1, np.uint8)
    for start in range(0, len(text), _CHUNK):
        chars = np.frombuffer(text, np.uint8)[start : start + _CHUNK]
        parity = np.packbits(chars == ord('"'))
        for shift in (1, 2, 4):
            parity ^= parity >> shift
        carry = np.bitwise_xor.accumulate(np.append(carry[-1:], parity & 1))
        yield start, chars, np.unpackbits(~(parity ^ -carry[:-1]), count=len(chars)).view(bool)


@cache
def _vectors(table: Table) -> Mapping[bytes, Vector]:
    found: dict[bytes, Vector] = {}
    for field in table.fields:
        kind = field.type
        if isinstance(kind, Vector):
            found[field.name.encode()] = kind
        for inner in kind.members if isinstance(kind, Union) else [kind.item if isinstance(kind, Vector) else kind]:
            if isinstance(inner, Table):
                found |= _vectors(inner)
    return found
