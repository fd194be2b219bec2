"""The elementwise functions of runtime/operations.py, chosen by name at compile time."""

import triton
import triton.language as tl


@triton.jit
def function_of(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "sigmoid":
        x = tl.sigmoid(x)
    elif NAME == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif NAME == "silu":
        x *= tl.sigmoid(x)
    elif NAME == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 * sqrt(2 / pi)
    elif NAME == "softplus":
        x = tl.where(x > 20, x, tl.log(1 + tl.exp(x)))
    else:
        tl.static_assert(NAME == "identity")
    return x


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        gate = tl.where(gate > 7, 7.0, gate)  # a minimum would hide NaN
        result = gate * tl.sigmoid(1.702 * gate) * (tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1)
    else:
        result = function_of(gate, ACTIVATION) * up
    return result
