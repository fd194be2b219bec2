"""Comparisons of the Triton kernels with float64 on what `gguf` decodes. Each takes a torch device first."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import gguf
import numpy as np
import torch
from torch.nn import functional

from placement import triton_scratch
from placement.plan import Limits, Plan
from placement.spec import Linear, Router, Tensor
from placement.step_layout import Rows, step_layout
from placement.weight_types import WEIGHT_TYPES
from runtime.gpu.triton_kernels import TritonKernels
from runtime.operations import (
    Activate,
    AddProduct,
    Embed,
    Gate,
    Gather,
    Norm,
    Project,
    ProjectHeads,
    Route,
    Routing,
)
from runtime.packing import pack
from runtime.step import Step
from tests.support.specs import make_spec

LIMITS = Limits(context=512, parallel=3, chunk=128)
FLOAT32, BFLOAT16 = 5e-5, 2.5e-2  # the largest error, as a share of the result's root mean square
FUNCTIONS = {
    "identity": torch.clone,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def decode(file_rows, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(file_rows, gguf.GGMLQuantizationType[name])


@cache
def _blocks(name):
    """Random bytes, which reach every code and scale, less the blocks whose factors are absurd."""
    kind, random = WEIGHT_TYPES[name], np.random.default_rng(0)
    blocks = random.integers(0, 256, (8192, kind.file_block_bytes), np.uint8)
    if name == "NVFP4":
        blocks[:, :4] &= 0x9F
    peaks = np.abs(decode(blocks, name)).max(axis=1)
    return blocks[(peaks > 0.02) & (peaks < 1.5)]


def assert_close(actual, expected, tolerance):
    actual, expected = actual.cpu().double(), expected.double()
    error = (actual - expected).abs().max() / expected.square().mean().sqrt()
    assert error < tolerance, f"off by {error:.2e} of the root mean square"


class Rig:
    """A device's buffers, made as a case asks for them. What is not given a value holds NaN."""

    def __init__(self, device, spec=None, **limits):
        spec = spec or make_spec(1, experts=8, used=3)
        self.device, self.random, self.limits = device, np.random.default_rng(1), replace(LIMITS, **limits)
        self.kernels = TritonKernels(Plan(spec, self.limits, {}, ()))
        layout = step_layout(spec, LIMITS)
        ropes = [(np.array(rope.frequencies), rope.magnitude) for rope in spec.ropes]
        self.step = Step(layout, np.full(layout.words, 1 << 30, np.int32), ropes)
        self.tensors = {}
        for buffer in triton_scratch.buffers(spec, list(spec.parts.values()), LIMITS):
            poison = torch.full(buffer.shape, -1, dtype=torch.int32, device=device)
            self.tensors[buffer.name] = poison.view(getattr(torch, buffer.dtype))

    def normal(self, *shape):
        return torch.from_numpy(self.random.standard_normal(shape, np.float32))

    def put(self, name, values):
        """Rows, followed by rows of NaN, or of an id that would crash."""
        filler = torch.nan if values.is_floating_point() else 1 << 30
        self.tensors[name] = torch.cat([values, torch.full((8, *values.shape[1:]), filler)]).to(
            self.device, values.dtype
        )
        return values.double()

    def expect(self, name, expected, tolerance):
        assert_close(self.tensors[name][: len(expected)], expected, tolerance)
        assert self.tensors[name][len(expected) :].isnan().all(), "wrote past the step's rows"

    def vector(self, name, size):
        values = self.normal(size)
        self.tensors[name] = values.to(self.device)
        return Tensor(name, "F32", (size,)), values.double()

    def matrix(self, name, type_name, *shape):
        kind, blocks = WEIGHT_TYPES[type_name], _blocks(type_name)
        picks = self.random.integers(0, len(blocks), (*shape[:-1], shape[-1] // kind.block))
        stack = blocks[picks].reshape(-1, shape[-2], kind.file_row_bytes(shape[-1]))
        packed = np.concatenate([pack(rows, kind, shape[-1]) for rows in stack])
        self.tensors[name] = torch.from_numpy(packed).to(self.device)
        return Tensor(name, type_name, shape), torch.tensor(decode(stack, type_name)).reshape(shape).double()

    def linear(self, name, type_name, rows, columns, biased=False):
        weight, matrix = self.matrix(name, type_name, rows, columns)
        bias, offsets = self.vector(f"{name}.bias", rows) if biased else (None, 0)
        return Linear(weight, bias), lambda x: x @ matrix.T + offsets

    def launch(self, operation, count, padded=None):
        self.step.counts[:] = 0
        self.step.counts[getattr(operation, "rows", Rows.TOKENS)] = count
        self.tensors["step"] = torch.from_numpy(self.step.words).to(self.device)
        self.kernels.launch(operation, self.tensors, self.step, padded or count)


def _tolerance(slots, experts=1):
    return FLOAT32 if slots <= max(2, experts) else BFLOAT16


def add_product(device, type_name, rows, columns, tokens, padded=None, size=1.0):
    rig = Rig(device)
    linear, apply = rig.linear("down", type_name, rows, columns, biased=True)
    x, before = rig.put("x", size * rig.normal(tokens, columns)), rig.put("out", rig.normal(tokens, rows))
    rig.launch(AddProduct(Rows.OUTPUTS, "x", linear, 0.5, "out"), tokens, padded)
    tolerance = FLOAT32 if type_name == "F32" else _tolerance(padded or tokens)
    rig.expect("out", before + 0.5 * apply(x), tolerance)


def hopper_order(device):
    """Only an interpreted kernel can be patched. A card compiles the order that suits it."""
    forced = mock.patch("runtime.gpu.triton_kernels.matrix_product.adjacent_columns", lambda: 2)
    with forced if device == "cpu" else nullcontext():
        add_product(device, "Q6_K", 37, 256, 5)


def exact_weights(device, type_name, tokens):
    """With activations that bfloat16 holds exactly, tensor cores lose nothing of 16-bit weights."""
    rig = Rig(device)
    linear, apply = rig.linear("weight", type_name, 40, 72)
    x = rig.put("x", rig.normal(tokens, 72).bfloat16().float())
    rig.put("out", torch.full((tokens, 40), torch.nan))
    rig.launch(Project(Rows.TOKENS, "x", ((linear, "out"),)), tokens)
    rig.expect("out", apply(x), FLOAT32)


def project(device, type_names, columns, tokens):
    rig = Rig(device)
    x, targets, expected = rig.put("x", rig.normal(tokens, columns)), [], {}
    for index, (type_name, rows) in enumerate(zip(type_names, (37, 16, 1, 20), strict=False)):
        linear, apply = rig.linear(f"weight{index}", type_name, rows, columns, biased=index != 1)
        targets.append((linear, f"out{index}"))
        expected[f"out{index}"] = 3 * apply(x)
        rig.put(f"out{index}", torch.full((tokens, rows), torch.nan))
    rig.launch(Project(Rows.LOGITS, "x", tuple(targets), 3), tokens)
    for name, values in expected.items():
        rig.expect(name, values, 2 * _tolerance(tokens))


def project_heads(device, type_name, tokens, padded):
    rig = Rig(device)
    weight, matrices = rig.matrix("weight", type_name, 3, 40, 64)
    x = rig.put("x", rig.normal(tokens, 3, 64))
    rig.put("out", torch.full((tokens, 3, 40), torch.nan))
    rig.launch(ProjectHeads("x", weight, "out"), tokens, padded)
    rig.expect("out", torch.einsum("hrc,thc->thr", matrices, x), _tolerance(padded))


def _gated(activation, gates, ups):
    if activation != "clamped_swiglu":
        return FUNCTIONS[activation](gates) * ups
    gates = gates.clamp(max=7)
    return gates * torch.sigmoid(1.702 * gates) * (ups.clamp(-7, 7) + 1)


def gate(device, gate_type, up_type, columns, activation, tokens):
    rig = Rig(device)
    gates, apply_gate = rig.linear("gate", gate_type, 35, columns, biased=True)
    ups, apply_up = rig.linear("up", up_type, 35, columns, biased=True)
    x = rig.put("x", rig.normal(tokens, columns))
    rig.put("out", torch.full((tokens, 35), torch.nan))
    rig.launch(Gate(Rows.TOKENS, "x", gates, ups, "out", None, activation), tokens)
    rig.expect("out", _gated(activation, apply_gate(x), apply_up(x)), 4 * _tolerance(tokens))


def experts(device, type_name, tokens, held, padded, biased):
    """Eight experts in the model and `held` in the stacks. One slot in five is skipped."""
    rig, used = Rig(device), 3
    width = max(WEIGHT_TYPES[type_name].block, 32)
    stacks = {}
    for name, rows in (("gate", width), ("up", width), ("down", 20)):
        tensor, matrices = rig.matrix(name, type_name, held, rows, width)
        bias, offsets = (
            rig.vector(f"{name}.bias", held * rows) if biased else (None, torch.zeros(held * rows))
        )
        stacks[name] = (
            Linear(replace(tensor, shape=(8, rows, width)), bias),
            matrices,
            offsets.view(held, rows),
        )
    skew = np.arange(held, 0, -1.0) ** 3
    ids = np.array([rig.random.choice(held, used, replace=False, p=skew / skew.sum()) for _ in range(tokens)])
    ids.flat[1::5] = -1
    rig.put("ids", torch.tensor(ids, dtype=torch.int32))
    routing = Routing(Router(stacks["gate"][0], used, True), "ids", "weights")
    weights, x = rig.put("weights", rig.normal(tokens, used)), rig.put("x", rig.normal(tokens, width))
    rig.put("gated", torch.full((tokens * used, width), torch.nan))
    before, kept = rig.put("out", rig.normal(tokens, 20)), torch.tensor(ids >= 0)
    tolerance = _tolerance(padded * used, 8)

    def apply(name, inputs):
        _, matrices, offsets = stacks[name]
        return torch.einsum("turc,tuc->tur", matrices[ids], inputs.expand(-1, used, -1)) + offsets[ids]

    rig.launch(Gate(Rows.TOKENS, "x", stacks["gate"][0], stacks["up"][0], "gated", routing), tokens, padded)
    gated = rig.tensors["gated"][: tokens * used].cpu().double().view(tokens, used, width)
    expected = functional.silu(apply("gate", x[:, None])) * apply("up", x[:, None])
    assert_close(gated[kept], expected[kept], 6 * tolerance)
    assert gated[~kept].isnan().all()
    rig.launch(AddProduct(Rows.TOKENS, "gated", stacks["down"][0], 0.5, "out", routing), tokens, padded)
    added = (apply("down", gated.nan_to_num()) * (weights * kept)[..., None]).sum(1)
    rig.expect("out", before + 0.5 * added, 2 * tolerance)


def far_offsets(device, tokens):
    """An expert, and a row of the embedding, that lie past 2 GiB. Untouched memory costs no RAM."""
    rig = Rig(device)
    near, matrix = rig.matrix("near", "Q8_0", 32, 64)
    last = (1 << 31) // near.packed_bytes + 1
    rig.tensors["far"] = torch.empty((last + 1) * near.packed_bytes, dtype=torch.uint8, device=device)
    rig.tensors["far"][-near.packed_bytes :] = rig.tensors["near"]
    stack = Linear(Tensor("far", "Q8_0", (last + 1, 32, 64)))
    rig.put("ids", torch.full((tokens, 1), last, dtype=torch.int32))
    rig.put("weights", torch.ones(tokens, 1))
    x = rig.put("x", rig.normal(tokens, 64))
    rig.put("out", torch.zeros(tokens, 32))
    routing = Routing(Router(stack, 1, True), "ids", "weights")
    rig.launch(AddProduct(Rows.TOKENS, "x", stack, 1.0, "out", routing), tokens)
    rig.expect("out", x @ matrix.T, FLOAT32)
    rig.step.token_ids[:tokens] = 32 * last + np.arange(tokens)
    rig.launch(Embed(Tensor("far", "Q8_0", (32 * (last + 1), 64)), 1.0, "x"), tokens)
    rig.expect("x", matrix[:tokens], FLOAT32)


def embed(device, type_name, width):
    rig, ids = Rig(device), [36, 5]
    table, matrix = rig.matrix("table", type_name, 37, width)
    rig.step.token_ids[:2] = ids
    rig.put("out", torch.full((2, width), torch.nan))
    rig.launch(Embed(table, 12, "out"), 2, 4)
    rig.expect("out", 12 * matrix[ids], FLOAT32)


def gather_and_norm(device, rows, width):
    rig, picks = Rig(device), [4, 0, 2]
    x = rig.put("x", rig.normal(5, width) * torch.tensor([1e-3, 1, 1, 1, 1e6])[:, None])
    (rig.step.output_rows if rows == Rows.OUTPUTS else rig.step.logit_rows)[:3] = picks
    weight, factors = rig.vector("weight", width)
    for name in ("picked", "out"):
        rig.put(name, torch.full((3, width), torch.nan))
    rig.launch(Gather(rows, "x", width, "picked"), 3, 4)
    rig.launch(Norm(rows, "picked", weight, 1e-5, "out"), 3, 4)
    rig.expect("picked", x[picks], 1e-12)
    rig.expect("out", torch.rms_norm(x[picks], (width,), factors, 1e-5), FLOAT32)


def norm_of_heads(device, heads, size):
    rig = Rig(device)
    x, before = (rig.put(name, rig.normal(5, heads, size)) for name in ("x", "out"))
    weight, factors = rig.vector("weight", size)
    rig.launch(Norm(Rows.TOKENS, "x", weight, 0.1, "out", heads, add=True), 5, 8)
    rig.expect("out", before + torch.rms_norm(x, (size,), factors, 0.1), FLOAT32)


def activate(device, name, times, factor, broadcast):
    rig, width = Rig(device), 700
    x = rig.normal(4, 1 if broadcast else width) * torch.tensor([0.01, 1, 30, 1e15])[:, None]
    x, before = rig.put("x", x), rig.put("out", rig.normal(4, width))
    tensor, value = rig.vector("factor", 1) if factor else (None, 1)
    rig.launch(
        Activate(Rows.OUTPUTS, "x", name, width, "out", "out" if times else None, 0.5, tensor, broadcast),
        4,
        8,
    )
    expected = FUNCTIONS[name](x) * (before if times else 1) * value / 2
    torch.testing.assert_close(rig.tensors["out"][:4].cpu().double(), expected, rtol=1e-5, atol=1e-6)
    assert rig.tensors["out"][4:].isnan().all()


def route(
    device, count, used, normalized, sigmoid=False, groups=1, groups_used=1, biased=False, scaled=False
):
    rig = Rig(device)
    scores = torch.cat([rig.normal(2, count) + (0 if sigmoid else 200), rig.normal(2, count).round().abs()])
    scores = rig.put("scores", scores)
    rig.put("ids", torch.zeros((4, used), dtype=torch.int32))
    rig.put("weights", torch.full((4, used), torch.nan))
    bias, offsets = rig.vector("bias", count) if biased else (None, 0)
    scales, factors = rig.vector("scales", count) if scaled else (None, torch.ones(count))
    linear = Linear(Tensor("router", "F32", (count, 8)))
    router = Router(linear, used, normalized, sigmoid, bias, groups, groups_used, scales)
    operation = Route(Rows.TOKENS, "scores", Routing(router, "ids", "weights"))
    rig.launch(operation, 4, 8)
    shares = scores.sigmoid() if sigmoid else scores.softmax(1)
    merits = (shares + offsets).view(4, groups, -1)
    losers = merits.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, groups_used:]
    merits[torch.arange(4)[:, None], losers] = -torch.inf
    ids = merits.flatten(1).argsort(descending=True, stable=True)[:, :used]
    assert rig.tensors["ids"][:4].tolist() == ids.tolist()
    shares = shares.gather(1, ids)
    rig.expect("weights", shares / (shares.sum(1, keepdim=True) if normalized else 1) * factors[ids], FLOAT32)
    rig.launch(operation, 5, 8)  # a row of NaN
    assert rig.tensors["ids"][4].tolist() == list(range(used))
