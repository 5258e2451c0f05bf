"""The workloads in PyTorch, eager and compiled."""

import warnings

import torch
import torch._inductor.config
from torch.nn import functional

from benchmarks.layers import BLOCK, EPSILON, SCALE, NotWrittenError, completed, padding
from benchmarks.training import LOSS_SCALE
from hipgraph.torch import FallbackWarning, backend

aten = torch.ops.aten

# torch.compile's mode for each peer. Its own CUDA graphs stay off, since every contender is captured alike.
MODES = {"eager": None, "compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class TorchLayers:
    """The methods of `layers.GraphLayers`, which take the weights that it drew in the same order."""

    uses_plain_ops = False  # ATen's own, which torch.compile can trace, and not the vendor's that eager mode picks

    def __init__(self, weights, forwards=None):
        self._weights, self._forwards = weights, forwards

    def _take(self, count):
        taken, self._weights = self._weights[:count], self._weights[count:]
        return taken

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        return functional.conv2d(x, *self._take(2 if bias else 1), stride=stride, padding=padding(size), groups=groups)

    def linear(self, x, features):
        return functional.linear(x, *self._take(2))

    def batch_norm(self, x, gain=1.0):
        return functional.batch_norm(x, *self._take(4))

    def layer_norm(self, x):
        return functional.layer_norm(x, x.shape[-1:], *self._take(2))

    def layer_scale(self, x, gain):
        return x * self._take(1)[0]

    def embedding(self, tokens, rows, width):
        return functional.embedding(tokens, *self._take(1))

    def add_positions(self, x):
        return x + self._take(1)[0]

    def prepend_token(self, x):
        return torch.cat([self._take(1)[0].expand(len(x), 1, -1), x], 1)

    def first_token(self, x):
        return x[:, 0]

    def split(self, x, parts):
        return x.chunk(parts, -1)

    def reshape(self, x, dim):
        return x.reshape(completed(dim, x.shape))

    def permute(self, x, order):
        return x.permute(order)

    def swish(self, x):
        return functional.silu(x)

    def sigmoid(self, x):
        return x.sigmoid()

    def tanh(self, x):
        return x.tanh()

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
        if x.dtype is torch.uint8:  # ATen refuses it with channels last, and is ten times slower with NCHW
            y, index = self.pool(x.float())
            return y.to(x.dtype), index
        return functional.max_pool2d(x, 2, return_indices=True)

    def unpool(self, x, index, index_mode="flat"):
        if x.dtype is torch.uint8 and not self.uses_plain_ops:  # only the compiler has it
            return self.unpool(x.float(), index).to(x.dtype)
        return functional.max_unpool2d(x, index, 2)

    def sum(self, x, axis):
        return x.sum(axis, keepdim=True)

    def gather(self, x, index):
        return x.index_select(0, index)

    def transpose(self, x):
        return x.T.contiguous()

    def conv_backward(self, dy, x, w, wanted):
        ones, groups = [1, 1], x.shape[1] // w.shape[1]
        gradients = aten.convolution_backward(dy, x, w, None, ones, ones, ones, False, [0, 0], groups, [*wanted, False])
        return tuple(gradients[number] for number in range(2) if wanted[number])

    def max_pool_with_index(self, x):
        return functional.max_pool2d(x, 3, 2, 1, return_indices=True)

    def max_pool_backward(self, dy, x, index):
        return aten.max_pool2d_with_indices_backward(dy, x, [3, 3], [2, 2], [1, 1], [1, 1], False, index)

    def relu_backward(self, dy, x):
        return aten.threshold_backward(dy, x, 0)

    def batch_norm_train(self, x, scale, bias):
        if self.uses_plain_ops:
            return tuple(torch.native_batch_norm(x, scale, bias, None, None, True, 0.1, EPSILON))
        return torch._batch_norm_impl_index(x, scale, bias, None, None, True, 0.1, EPSILON, True)[:3]

    def batch_norm_again(self, x, scale, bias, mean, inv_variance):
        return functional.batch_norm(x, mean, inv_variance**-2 - EPSILON, scale, bias)

    def batch_norm_backward(self, dy, x, scale, bias, *statistics):
        if self.uses_plain_ops:
            return aten.native_batch_norm_backward(dy, x, scale, None, None, *statistics, True, EPSILON, [True] * 3)
        return self._backward(lambda *leaves: self.batch_norm_train(*leaves)[0], dy, x, scale, bias)

    def layer_norm_backward(self, dy, x, scale, bias, *statistics):
        return aten.native_layer_norm_backward(dy, x, x.shape[-1:], *statistics, scale, bias, [True] * 3)

    def rms_norm(self, x):
        return functional.rms_norm(x, x.shape[-1:], *self._take(1), EPSILON)

    def rms_norm_backward(self, dy, x, scale, inv_rms):
        if x.is_cuda:
            return aten._fused_rms_norm_backward(dy, x, x.shape[-1:], inv_rms, scale, [True] * 2)
        return rms_norm_gradients(dy, x, scale, inv_rms)

    def attention(self, q, k, v, causal):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] > k.shape[1])

    def attention_backward(self, do, q, k, v, o, stats):
        return self._backward(lambda *leaves: self.attention(*leaves, causal=True), do, q, k, v)

    def quantize(self, x):
        return torch.quantize_per_tensor(x, SCALE, 0, torch.qint8)

    def block_quantize(self, x):
        blocks = x.unflatten(-1, (-1, BLOCK))
        fraction, exponent = torch.frexp(blocks.abs().amax(-1).float())
        exponent = exponent - 9 + (fraction > 0.875)  # the largest float8 is 0.875 * 2 ** 9
        y = (blocks * torch.exp2(-exponent.float()).to(x.dtype)[..., None]).flatten(-2)
        return y.to(torch.float8_e4m3fn), (exponent + 127).to(torch.uint8).view(torch.float8_e8m0fnu)

    def block_dequantize(self, like, x, scale):
        return x.to(like.dtype).unflatten(-1, (-1, BLOCK)).mul_(scale.to(like.dtype)[..., None]).flatten(-2)

    def moe(self, x, weight, ends):
        return torch._grouped_mm(x[0], weight, ends)

    def moe_backward(self, dy, x, ends):
        return torch._grouped_mm(dy[0].T, x[0], ends).mT

    def _backward(self, forward, gradient, *inputs):
        """Runs `forward` once and keeps it. Calling its node avoids autograd's threads and streams, so it captures."""
        if not self._forwards:
            with torch.enable_grad():
                self._forwards.append(forward(*[x.detach().requires_grad_() for x in inputs]))
        return self._forwards[0].grad_fn(gradient)[: len(inputs)]


class TracedLayers(TorchLayers):
    uses_plain_ops = True


class _TrainedLayers(TorchLayers):
    """With the casts that `torch.autocast` would add."""

    def conv(self, x, channels, size, stride=1, groups=1, bias=True):
        return TorchLayers(self._rounded(2 if bias else 1, x)).conv(x, channels, size, stride, groups, bias)

    def linear(self, x, features):
        return functional.linear(x, *self._rounded(2, x))

    def batch_norm(self, x, gain=1.0):
        return functional.batch_norm(x, None, None, *self._take(2), training=True)

    def _rounded(self, count, like):
        return [weight.to(like.dtype) for weight in self._take(count)]


def rms_norm_gradients(dy, x, scale, inv_rms):
    normalized, scaled = x * inv_rms, dy * scale
    return inv_rms * (scaled - normalized * (scaled * normalized).mean(-1, keepdim=True)), (dy * normalized).sum(0)


class Module(torch.nn.Module):
    """Holds the weights as parameters, so that freezing may fold them."""

    def __init__(self, work, weights, layers):
        super().__init__()
        self.work, self.layers, self.forwards = work, layers, []
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(w, requires_grad=False) for w in weights)

    def forward(self, *inputs):
        results = self.work(self.layers(list(self.weights), self.forwards), *inputs)
        return results if isinstance(results, tuple) else (results,)

    def compiled(self, **options):
        return torch.compile(self, fullgraph=True, dynamic=False, **options)


class TrainingStep:
    """What `training.Tape` computes, through autograd."""

    def __init__(self, work, weights):
        self.work, self.weights = work, weights

    def loss(self, weights, x, labels):
        logits = self.work(_TrainedLayers(weights), x)
        return functional.cross_entropy(logits.to(weights[0].dtype), labels) * LOSS_SCALE

    def __call__(self, *inputs):
        # Autograd ties a leaf to the stream that first uses it, and a capture may wait for no other.
        leaves = [torch.nn.Parameter(weight) for weight in self.weights]
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):  # cuDNN's choices are per thread
            loss = self.loss(leaves, *inputs)
            return loss.detach(), *torch.autograd.grad(loss, leaves)

    def compiled(self, **options):
        self.loss = torch.compile(self.loss, fullgraph=True, dynamic=False, **options)
        return self


def configure():
    """Float32 means float32, and nothing records gradients."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # deprecated, and still the fastest way


def prepare(peer, case, nchw):
    """The peer's call, already compiled. Its images are in the row's layout, or else NCHW."""
    _refuse_quantized(case)
    torch.backends.cudnn.benchmark = True
    module, inputs = case.module(TracedLayers if MODES[peer] else TorchLayers), case.peer_inputs
    if nchw:
        inputs = [x.contiguous() for x in inputs]
        for weight in module.weights:
            weight.data = weight.contiguous()
    if MODES[peer]:
        module = module.compiled(mode=MODES[peer])
        with torch.no_grad(), torch._inductor.config.patch(freezing=case.row.is_model and not case.row.is_training):
            module(*inputs)
    return lambda: module(*inputs)


def through_hipgraph(case, engine, autotune):
    """The row's call, already compiled by hipgraph's backend. An op that it leaves to PyTorch is an error."""
    _refuse_quantized(case)
    options = {"engine": engine, "autotune": autotune, "freezing": not case.row.is_training}
    module = case.module(TracedLayers).compiled(backend=backend, options=options)
    with torch.no_grad(), warnings.catch_warnings(action="error", category=FallbackWarning):
        module(*case.peer_inputs)
    return lambda: module(*case.peer_inputs)


def _refuse_quantized(case):
    if case.row.is_quantized:
        raise NotWrittenError("quantized rows are not written for PyTorch's integer kernels")
