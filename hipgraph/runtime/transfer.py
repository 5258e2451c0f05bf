"""Copies between devices, which go through the host."""

import math

from hipgraph.plugin import HOST, Device, Memory, Stream, TensorInfo, raw_bytes


def transfer(
    tensor: TensorInfo,
    source: tuple[Device, Memory, Stream],
    target: tuple[Device, Memory, Stream],
) -> None:
    """Copies a tensor. Gaps between its elements are kept in a target on the host, and overwritten elsewhere."""
    (sender, memory, stream), (receiver, destination, target_stream) = source, target
    if sender is HOST:
        data = raw_bytes(memory)
    elif receiver is HOST:
        data = raw_bytes(destination)
        if data.nbytes == destination.nbytes:
            sender.download(memory, data, stream)
            return
        data = HOST.allocate(data.nbytes)
        sender.download(memory, data, stream)
    else:
        data = HOST.allocate(tensor.nbytes)
        sender.download(memory, data, stream)
    receiver.upload(destination, data, target_stream)


def transfer_into_view(
    tensor: TensorInfo, source: tuple[Device, Memory, Stream], target: tuple[Device, Memory, Stream]
) -> None:
    """The same, into a caller's device array, whose gaps may hold other data."""
    if tensor.nbytes == math.prod(tensor.dim) * tensor.data_type.itemsize:
        transfer(tensor, source, target)
        return
    merged = (HOST, HOST.empty(tensor), None)
    target[0].download(target[1], raw_bytes(merged[1]), target[2])
    transfer(tensor, source, merged)
    transfer(tensor, merged, target)
