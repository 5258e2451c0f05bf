"""Keeps arrays alive while work is queued on a stream that their library does not know of.

Its memory pool would otherwise hand their bytes out again as soon as the caller drops them.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from queue import SimpleQueue
from typing import Any

from hipgraph.plugin import HOST, Device, Stream
from hipgraph.runtime.binding import Bound
from hipgraph.runtime.routing import Route

Fences = dict[Hashable, Callable[[], object]]  # the latest of each timeline
SHARE = 16  # a call waits for its stream once more than one part in so many of a device's memory is held


class Hold:
    """Lasts as long as one call, or one bound call. Its arrays then stay until their work is done."""

    def __init__(self, device: Device, arrays: list[object], nbytes: int) -> None:
        self._device, self._keeper = device, _keeper()
        self._fences: Fences = {}
        weakref.finalize(self, self._keeper.keep, self._fences, arrays, nbytes).atexit = False

    def extend(self, stream: Stream) -> None:
        """Over the work that `stream` has now."""
        if fence := self._device.fence(stream):
            self._fences[self._device.timeline(stream)] = fence
            if self._keeper.nbytes > self._device.memory_bytes / SHARE:  # a caller far ahead would fill the device
                fence()


def hold_for(route: Route, values: Sequence[Any], arrays: Sequence[Bound], stream: Stream) -> Hold | None:
    """Needed unless every device array is of one library, and the call is on that library's current stream."""
    if route.leader is None:
        return None
    kind, leader = arrays[route.leader][:2]
    if stream is None or stream == kind.current_stream(leader):
        for bound, value in zip(arrays, values, strict=True):
            if (bound.kind is not kind or bound.array is not value) and bound.form[0] != HOST.id:
                break
        else:
            return None
    anchors = [bound.kind.anchor(bound.array) for bound in arrays]
    return Hold(route.schedule.device, anchors, sum(tensor.nbytes for tensor in route.tensors))


class _Keeper:
    """A thread that waits for fences. The garbage collector may call `keep` anywhere, so all of it is reentrant."""

    def __init__(self) -> None:
        self.nbytes, self._lock = 0, threading.RLock()
        self._kept: SimpleQueue[tuple[Fences, list[object], int]] = SimpleQueue()
        threading.Thread(target=self._run, name="hipgraph-keeper", daemon=True).start()

    def keep(self, fences: Fences, arrays: list[object], nbytes: int) -> None:
        if fences:
            with self._lock:
                self.nbytes += nbytes
            self._kept.put((fences, arrays, nbytes))

    def _run(self) -> None:
        while True:
            fences, arrays, nbytes = self._kept.get()
            while fences:
                with suppress(Exception):  # work that has failed is over too
                    fences.popitem()[1]()
            arrays.clear()
            with self._lock:
                self.nbytes -= nbytes


_keeper = cache(_Keeper)
