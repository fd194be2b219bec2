"""Runs Triton kernels on the CPU, in a process of their own: Triton decides that on its first import."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache


def interpreted(case, *arguments, **options):
    return _process().submit(case, *arguments, **options).result()


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter)


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import numpy as np
    import torch
    import triton.language as tl
    from triton.runtime import interpreter

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # NaN in lanes that are masked
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    # The interpreter truncates to bfloat16 and multiplies its bits as integers. Do as the hardware does.
    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def create_fp_trunc(self, value, dtype):
        if dtype.scalar != tl.bfloat16:
            return self.cast_impl(value, dtype)
        rounded = torch.tensor(value.data).bfloat16().view(torch.uint16)
        return handle(rounded.numpy(), tl.bfloat16)

    def operand(value):
        """Tensor cores ignore the last 13 bits of a float32."""
        if value.dtype.scalar != tl.float32:
            return widened(value)
        return handle((value.data.view(np.uint32) & 0xFFFFE000).view(np.float32), tl.float32)

    dot = builder.create_dot
    builder.create_dot = lambda self, a, b, *rest: dot(self, operand(a), operand(b), *rest)
    builder.create_fp_ext = lambda self, value, dtype: self.cast_impl(widened(value), dtype)
    builder.create_fp_trunc = create_fp_trunc

    # It gives a comparison the type of its operands, which shows when a scalar one is broadcast.
    splat = builder.create_splat
    builder.create_splat = lambda self, shape, value: splat(
        self, shape, handle(value.data, tl.int1) if value.data.dtype == bool else value
    )

    # Before 3.9, a constant with a tensor on its right gives a constant that holds the tensor.
    tl.constexpr.__new__ = lambda cls, value=None: (
        value if isinstance(value, tl.tensor) else object.__new__(cls)
    )

    # It also patches the language anew for each call within a kernel, which would be most of its time.
    interpreter._patch_lang(tl.standard.sum.fn)  # that module sees `tl.core`; a launch patches `tl`
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **options: self.rewrite()(*args, **options)
