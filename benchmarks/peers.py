"""The workloads in PyTorch, eager and compiled."""

import torch
import torch._inductor.config
from torch.nn import functional

# torch.compile's mode for each peer. Its own CUDA graphs stay off, since every contender is captured alike.
MODES = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class TorchLayers:
    """The methods of `layers.GraphLayers`, which take the weights that it drew in the same order."""

    def __init__(self, weights):
        self._weights = weights

    def _take(self, count):
        taken, self._weights = self._weights[:count], self._weights[count:]
        return taken

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        return functional.conv2d(x, *self._take(2 if bias else 1), stride=stride, padding=size // 2, groups=groups)

    def linear(self, x, features):
        return functional.linear(x, *self._take(2))

    def batch_norm(self, x, gain=1.0):
        return functional.batch_norm(x, *self._take(4))

    def layer_norm(self, x):
        return functional.layer_norm(x, x.shape[-1:], *self._take(2))

    def relu(self, x):
        return functional.relu(x)

    def relu6(self, x):
        return functional.relu6(x)

    def gelu(self, x):
        return functional.gelu(x)

    def softmax(self, x):
        return functional.softmax(x, -1)

    def mean(self, x):
        return x.mean((2, 3))

    def max_pool(self, x):
        return functional.max_pool2d(x, 3, 2, 1)

    def pool(self, x, index_mode="flat"):
        return functional.max_pool2d(x, 2, return_indices=True)

    def unpool(self, x, index, index_mode="flat"):
        return functional.max_unpool2d(x, index, 2)


class Module(torch.nn.Module):
    """Holds the weights as parameters, so that freezing may fold them."""

    def __init__(self, work, weights):
        super().__init__()
        self.work = work
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(w, requires_grad=False) for w in weights)

    def forward(self, *inputs):
        results = self.work(TorchLayers(list(self.weights)), *inputs)
        return results if isinstance(results, tuple) else (results,)


def configure():
    """Float32 means float32, and nothing records gradients."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)


def prepare(peer, module, inputs, freezing):
    """The peer's call, already compiled."""
    torch.backends.cudnn.benchmark = True
    if MODES[peer]:
        module = torch.compile(module, mode=MODES[peer], fullgraph=True, dynamic=False)
        with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
            module(*inputs)
    return lambda: module(*inputs)
