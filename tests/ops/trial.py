"""A graph that is built in step with its twin in PyTorch."""

from numpy.testing import assert_allclose

from hipgraph.testing.cases.case import LAYOUTS, Case
from hipgraph.testing.guard import run


class Trial(Case):
    def __init__(self, name, torch):
        super().__init__(name)
        self.torch, self.expected = torch, {}

    def ints(self, low, high, count):
        return self.rng.integers(low, high, count, endpoint=True).tolist()

    def twin(self, tensor):
        return tensor, self.torch.from_numpy(self.arrays[tensor.name].copy())

    def pair(self, dim, **options):
        """The same random input as a tensor of this graph and of PyTorch."""
        return self.twin(self.draw(dim, "float64", self.pick(LAYOUTS), **options))

    def leaf(self, dim, **options):
        tensor, twin = self.pair(dim, **options)
        return tensor, twin.requires_grad_()

    def expect(self, tensor, value):
        self.expected[self.out(tensor, form=self.pick(LAYOUTS[:5])).name] = value.detach().numpy()

    def expect_gradients(self, tensors, result, sources, dy):
        for tensor, value in zip(
            tensors, self.torch.autograd.grad(result, sources, dy, retain_graph=True), strict=True
        ):
            self.expect(tensor, value.reshape(tensor.dim))

    def check(self):
        results = run(self.build(engine="numpy"), self.arrays)
        for name, want in self.expected.items():
            assert results[name].shape == want.shape, name
            assert_allclose(results[name], want, rtol=1e-12, atol=1e-13, err_msg=name)


def padded(F, x, pre, post, value=0.0):
    return F.pad(x, [amount for pair in zip(pre[::-1], post[::-1], strict=True) for amount in pair], value=value)


def random_convolution(g):
    """The dims of x and w, the stride, the dilation, and the padding before and after."""
    rank, groups = g.pick([1, 2, 3]), g.pick([1, 1, 2, 3])
    window, stride, dilation = (g.ints(1, 3, rank) for _ in range(3))
    pre, post = g.ints(0, 3, rank), g.ints(0, 3, rank)
    batch, channels, filters = g.ints(1, 3, 3)
    plane = [(k - 1) * d + extra for k, d, extra in zip(window, dilation, g.ints(1, 6, rank), strict=True)]
    return (batch, groups * channels, *plane), (groups * filters, channels, *window), stride, dilation, pre, post
