"""A case's arrays in the memory of an OpenCL device, so that no copy is timed."""

import pyopencl as cl
import pyopencl.array
import torch

from benchmarks import timing
from benchmarks.case import Case


class Resident:
    """Binding a plan to `arrays` makes its calls enqueue on `queue`, without blocking."""

    def __init__(self, case: Case, queue: cl.CommandQueue) -> None:
        self._case, self.queue = case, queue
        self.arrays = {}
        for tensor in (*case.graph.inputs, *case.graph.outputs):
            data_type = tensor.data_type.numpy
            strides = tuple(stride * data_type.itemsize for stride in tensor.stride)
            self.arrays[tensor.name] = cl.array.Array(self.queue, tuple(tensor.dim), data_type, strides=strides)
        self._upload()

    def batch(self, call) -> timing.Batch:
        return timing.repeated(call, "cpu", self.queue.finish)

    def through_device(self, run) -> list[torch.Tensor]:
        """Copies the case's arrays in, with any poison, calls `run`, and copies the results back."""
        self._upload()
        run()
        for tensor in self._case.graph.outputs:
            target = _bytes(self._case.arrays[tensor.name])
            staged = torch.empty_like(target, device="cpu")
            cl.enqueue_copy(self.queue, staged.numpy(), self.arrays[tensor.name].base_data)
            target.copy_(staged)
        return self._case.outputs

    def _upload(self) -> None:
        for name, array in self.arrays.items():
            cl.enqueue_copy(self.queue, array.base_data, _bytes(self._case.arrays[name]).cpu().numpy())


def _bytes(tensor):
    """The memory of a tensor, which is packed in some order of its axes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
