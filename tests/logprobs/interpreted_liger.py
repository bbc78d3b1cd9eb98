"""Import this first, and Liger's kernels run on the CPU. It fills two gaps of Triton's interpreter."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from liger_kernel.ops import geglu, rms_norm, swiglu


class Scalar(float):
    def to(self, _):
        return float(self)


rms_norm.rsqrt = lambda values: tl.rsqrt(values)
geglu.tanh = lambda values: 2 / (1 + tl.exp(-2 * values)) - 1
for kernel in (swiglu._swiglu_forward_kernel, swiglu._swiglu_backward_kernel):
    kernel.run = lambda *args, run=kernel.run, **more: run(
        *(Scalar(it) if type(it) is float else it for it in args), **more
    )
