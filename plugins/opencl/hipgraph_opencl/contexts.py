"""Callers' own contexts. Each is an unlisted device, which lasts while a graph or a plan refers to it."""

import itertools
import threading
from typing import Any
from weakref import WeakValueDictionary

import pyopencl as cl

from hipgraph.errors import NotSupportedError
from hipgraph_opencl.device import OpenclDevice
from hipgraph_opencl.process import check_process
from hipgraph_opencl.queues import Queue, listed

_PREFIX = "opencl:context"
_numbers = itertools.count()
_lock = threading.Lock()
# By the addresses of a context and of a device in it. Each value holds its context, so no address is stale.
_devices: WeakValueDictionary[tuple[int, int], OpenclDevice] = WeakValueDictionary()


class _Id(str):
    """A graph knows the device of an example array only by its id, so the id keeps the device."""

    device: OpenclDevice

    def __deepcopy__(self, memo: object) -> "_Id":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def device_for(owner: Any) -> OpenclDevice:
    """For a queue, or for the first device of a context."""
    check_process()
    context, native = (owner, owner.devices[0]) if isinstance(owner, cl.Context) else (owner.context, owner.device)
    key = context.int_ptr, native.int_ptr
    with _lock:
        return _devices.get(key) or _devices.setdefault(key, _new_device(context, native))


def _new_device(context: Any, native: Any) -> OpenclDevice:
    for _, queue in listed():  # the context may be hipgraph's own, which `plan.device.stream(None)` leads to
        if queue.holds(context, native) and isinstance(queue.device, OpenclDevice):
            return queue.device
    name, queue = _Id(f"{_PREFIX}{next(_numbers)}"), Queue(native, context)
    queue.device = name.device = OpenclDevice(name, queue)
    return name.device


def find(wish: object) -> OpenclDevice | None:
    """The device for a queue, a context, or the id that one has been given."""
    if isinstance(wish, cl.CommandQueue | cl.Context):
        device = device_for(wish)
    elif isinstance(wish, str) and wish.startswith(_PREFIX):
        with _lock:
            known = {other.id: other for other in _devices.values()}
        if wish not in known:
            raise NotSupportedError(f"no graph or plan refers to {wish} any more; pass its queue as device=")
        device = known[wish]
    else:
        return None
    if device.queue.defect:
        raise NotSupportedError(f"{device!r} is unusable: {device.queue.defect}")
    return device
