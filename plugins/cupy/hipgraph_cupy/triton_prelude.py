"""What every generated Triton module starts with."""

from hipgraph_cupy.hardware import Hardware

_COMMON = """import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def softmax_base(scores, scale, peak):
    grown = tl.maximum(peak, tl.max(scores, 1) * scale, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(grown == float("-inf"), 0.0, grown), grown
"""

# AMD's matrix cores multiply float32 as it is.
_NATIVE_DOT = """
@triton.jit
def float32_dot(a, b, sums):
    return tl.dot(a, b, sums, input_precision="{precision}")
"""

# NVIDIA's do not, but three bfloat16 pieces hold all 24 bits of a float32, and the three smallest of their
# nine products lie below its last bit. The first piece is truncated, since rounding it up could overflow.
# An infinity makes the small products NaN, and the largest product alone then has the answer. Tensor cores
# truncate as they add, so the running sum is kept outside them.
_SPLIT_DOT = """
@triton.jit
def pieces(x):
    high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    high = tl.where(x == x, high, x)
    middle = (x - high).to(tl.bfloat16)
    return high.to(tl.bfloat16), middle, (x - high - middle.to(tl.float32)).to(tl.bfloat16)

@triton.jit
def float32_dot(a, b, sums):
    a0, a1, a2 = pieces(a)
    b0, b1, b2 = pieces(b)
    small = tl.dot(a2, b0, tl.dot(a0, b2, tl.dot(a1, b1)))
    small = tl.dot(a1, b0, tl.dot(a0, b1, small))
    return sums + tl.dot(a0, b0, tl.where(small == small, small, 0.0))
"""


def prelude(gpu: Hardware) -> str:
    if not gpu.capability:
        return _COMMON + _NATIVE_DOT.format(precision="ieee")
    return _COMMON + (_NATIVE_DOT.format(precision="tf32") if gpu.allows_tf32 else _SPLIT_DOT)
