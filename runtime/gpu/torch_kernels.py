"""Every operation in plain torch: the reference for other kernels, and the kernels of any torch device.

Work is cut into slices whose temporaries stay within the plan's "temporary" buffer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from placement.gpu_scratch import PEAK_BYTES_PER_WEIGHT, expert_bytes, temporary_bytes
from placement.plan import PAGE_TOKENS, Plan
from placement.spec import Linear, Router, Tensor
from placement.step_layout import Field, Rows
from placement.weight_types import TILE_ROWS, tile_count
from runtime.gpu.dequantize import Dequantizer
from runtime.gpu.operands import rows_of
from runtime.gpu.torch_attention import attend, rms_norm, rotate, slices
from runtime.gpu.torch_pages import keys_and_values
from runtime.gpu.torch_recurrence import Slots, convolve, recur
from runtime.operations import (
    Activate,
    AddProduct,
    Attend,
    Embed,
    Gate,
    Gather,
    Norm,
    Operation,
    Project,
    ProjectHeads,
    Recur,
    Route,
    Routing,
)
from runtime.step import Step

_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "clamped_swiglu": lambda x: x.clamp_(max=7).mul(1.702).sigmoid_().mul_(x),
}


class TorchKernels:
    """Takes counts and spans from the `Step` in RAM, so its launches cannot be captured."""

    def __init__(self, plan: Plan):
        self._room_bytes, self._kv_type = temporary_bytes(plan.spec), plan.limits.kv_type
        self._dequantizers: dict[str, Dequantizer] = {}

    def launch(
        self, operation: Operation, tensors: Mapping[str, torch.Tensor], step: Step, tokens: int
    ) -> None:
        count = int(step.counts[rows_of(operation)])
        if not count:
            return
        launch = _Launch(tensors, step, count, self._room_bytes, self._dequantizers)
        match operation:
            case Embed():
                launch.embed(operation)
            case Gather():
                launch.gather(operation)
            case Norm():
                launch.norm(operation)
            case Activate():
                launch.activate(operation)
            case ProjectHeads():
                launch.project_heads(operation)
            case Project():
                launch.project(operation)
            case Attend():
                launch.attend(operation, self._kv_type)
            case Recur():
                launch.recur(operation)
            case Route():
                launch.route(operation)
            case Gate():
                launch.gate(operation)
            case AddProduct():
                launch.add_product(operation)


@dataclass
class _Launch:
    tensors: Mapping[str, torch.Tensor]
    step: Step
    count: int
    room_bytes: int
    dequantizers: dict[str, Dequantizer]

    def embed(self, op: Embed) -> None:
        width = op.table.columns
        ids, out = self._field(self.step.layout.token_ids), self._rows(op.out, width)
        tiles = self._tiles(op.table)
        for rows in self._weight_slices(self.count, width):
            whole = self._dequantize(op.table, tiles.index_select(0, ids[rows] // TILE_ROWS))
            wanted = torch.arange(0, len(whole), TILE_ROWS, device=out.device) + ids[rows] % TILE_ROWS
            torch.mul(whole.index_select(0, wanted), op.scale, out=out[rows])
            del whole

    def gather(self, op: Gather) -> None:
        layout = self.step.layout
        index = self._field(layout.output_rows if op.rows == Rows.OUTPUTS else layout.logit_rows)
        source = self.tensors[op.x].view(-1, op.width)
        torch.index_select(source, 0, index[: self.count], out=self._rows(op.out, op.width))

    def norm(self, op: Norm) -> None:
        x, out = (self._heads(name, op.heads, op.weight.elements) for name in (op.x, op.out))
        for rows in self._row_slices(self.count, x[0].numel()):
            normed = torch.empty_like(x[rows]) if op.add else out[rows]
            rms_norm(x[rows], self.tensors[op.weight.name], op.epsilon, normed)
            if op.add:
                out[rows].add_(normed)

    def activate(self, op: Activate) -> None:
        x, out = self._rows(op.x, 1 if op.broadcast else op.width), self._rows(op.out, op.width)
        for rows in self._row_slices(self.count, op.width):
            times = self._rows(op.times, op.width)[rows] if op.times else None
            values = _FUNCTIONS[op.function](x[rows]).expand(-1, op.width)
            torch.mul(values if times is None else values * times, op.scale, out=out[rows])
        if op.factor:
            out *= self.tensors[op.factor.name]

    def project(self, op: Project) -> None:
        for linear, name in op.targets:
            out = self._rows(name, linear.weight.rows)
            for where, product in self._products(self._rows(op.x, linear.weight.columns), linear):
                out[where] = product.mul_(op.scale)

    def project_heads(self, op: ProjectHeads) -> None:
        weight, tiles = op.weight, tile_count(op.weight.rows)
        x, out = (
            self._heads(op.x, weight.experts, weight.columns),
            self._heads(op.out, weight.experts, weight.rows),
        )
        stack = self.tensors[weight.name].view(weight.experts, tiles, -1)
        for heads in self._weight_slices(weight.experts, tiles * weight.columns):
            for some in self._weight_slices(tiles, weight.columns):
                columns, packed = _rows_in(some, weight), stack[heads, some]
                matrices = self._dequantize(weight, packed.flatten(0, 1)).unflatten(0, (len(packed), -1))
                matrices = matrices[:, : columns.stop - columns.start].mT
                for rows in self._row_slices(self.count, len(packed) * max(matrices.shape[1:])):
                    out[rows, heads, columns] = (x[rows, heads].transpose(0, 1) @ matrices).transpose(0, 1)
                del matrices

    def attend(self, op: Attend, kv_type: str) -> None:
        block, layout = op.attention, self.step.layout
        cache = keys_and_values(self.tensors[op.cache], block, kv_type)
        queries, out = (
            self._heads(op.queries, block.heads, block.head_size),
            self._heads(op.out, block.heads, block.value_size),
        )
        latent = self._heads(op.latent_queries, block.heads, block.value_size) if op.latent_queries else None
        rotations = self._field(layout.rotations).view(torch.float32)[:, op.rope_index]
        positions, sequences = self._field(layout.positions), self._field(layout.sequences)
        tables = self._field(layout.window_tables if block.window else layout.page_tables)
        width, sinks = (
            block.heads * max(block.head_size, block.value_size, PAGE_TOKENS),
            self._vector(block.sinks),
        )

        def turn(heads: torch.Tensor, norm: Tensor | None, rows: slice) -> torch.Tensor:
            if norm:
                rms_norm(heads[rows], self.tensors[norm.name], op.epsilon, heads[rows])
            rotate(heads[rows], block, rotations[rows])
            return heads[rows]

        for rows in self._row_slices(self.count, width):
            turn(queries, block.query_norm, rows)
            if op.keys and op.values:
                where = tables[sequences[rows], positions[rows] // PAGE_TOKENS], positions[rows] % PAGE_TOKENS
                cache[0].write(
                    turn(self._heads(op.keys, block.kv_heads, block.head_size), block.key_norm, rows), *where
                )
                cache[1].write(self._heads(op.values, block.kv_heads, block.value_size)[rows], *where)
        for index, own in self._sequences():
            for rows in self._row_slices(own.stop - own.start, width):
                position = self.step.spans[index].position + rows.start
                out[own][rows] = attend(
                    queries[own][rows], None if latent is None else latent[own][rows], position,
                    cache, tables[index], block, sinks, self.room_bytes // 2,
                )  # fmt: skip

    def recur(self, op: Recur) -> None:
        rule, out = op.rule, self._heads(op.out, op.rule.heads, op.rule.value_size)
        inputs, convolved = self._rows(op.inputs, rule.channels), self._rows(op.convolved, rule.channels)
        decays, strengths = self._rows(op.decays, rule.heads), self._rows(op.strengths, rule.heads)
        taps, bias, scale = (
            self.tensors[it.name] for it in (rule.convolution, rule.decay_bias, rule.decay_scale)
        )
        for index, own in self._sequences():
            targets = {
                token: slot for token, slot in enumerate(self.step.state_targets[own].tolist()) if slot >= 0
            }
            slots = Slots(self.tensors[op.state], int(self.step.state_sources[index]), targets)
            convolve(rule, inputs[own], taps.view(rule.taps, -1), slots, convolved[own])
            recur(
                rule, op.epsilon, convolved[own], (decays[own], bias, scale), strengths[own], slots,
                out[own], self.room_bytes * 3 // 4,
            )  # fmt: skip

    def route(self, op: Route) -> None:
        router = op.routing.router
        scores = self._rows(op.scores, router.scores.weight.rows)
        ids, weights = self._rows(op.routing.ids, router.used), self._rows(op.routing.weights, router.used)
        for rows in self._row_slices(self.count, 3 * scores.shape[1]):
            shares = scores[rows].sigmoid() if router.sigmoid else scores[rows].softmax(-1)
            best = _ranks(self._merits(router, shares) if router.sigmoid else scores[rows])[:, : router.used]
            chosen = shares.gather(1, best)
            if router.normalized:
                chosen /= chosen.sum(-1, keepdim=True) + 1e-20
            if router.expert_scales:
                chosen *= self.tensors[router.expert_scales.name][best]
            ids[rows], weights[rows] = best, chosen

    def gate(self, op: Gate) -> None:
        width, x = op.gate.weight.rows, self._rows(op.x, op.gate.weight.columns)
        if not op.routing:
            self._gate(op, x, self._rows(op.out, width), 0)
            return
        used = op.routing.router.used
        out = self._rows(op.out, used * width).view(-1, width)
        for expert, pairs in self._assignments(op.routing, width + x.shape[1]):
            gated = out.new_empty((len(pairs), width))
            self._gate(op, x.index_select(0, pairs // used), gated, expert)
            out.index_copy_(0, pairs, gated)

    def add_product(self, op: AddProduct) -> None:
        width, out = op.linear.weight.columns, self._rows(op.out, op.linear.weight.rows)
        if not op.routing:
            for where, product in self._products(self._rows(op.x, width), op.linear):
                out[where].add_(product, alpha=op.scale)
            return
        used = op.routing.router.used
        x = self._rows(op.x, used * width).view(-1, width)
        weights = self._rows(op.routing.weights, used).view(-1, 1)
        for expert, pairs in self._assignments(op.routing, width):
            for (rows, columns), product in self._products(x.index_select(0, pairs), op.linear, expert):
                product *= weights.index_select(0, pairs[rows]) * op.scale
                out[:, columns].index_add_(0, pairs[rows] // used, product)

    def _merits(self, router: Router, shares: torch.Tensor) -> torch.Tensor:
        merits = shares + (self.tensors[router.choice_bias.name] if router.choice_bias else 0)
        if router.groups > router.groups_used:
            groups = merits.unflatten(1, (router.groups, -1))
            losers = _ranks(groups.topk(min(2, groups.shape[2])).values.sum(-1))[:, router.groups_used :]
            groups.scatter_(1, losers[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        return merits

    def _gate(self, op: Gate, x: torch.Tensor, out: torch.Tensor, expert: int) -> None:
        for where, product in self._products(x, op.gate, expert):
            out[where] = _FUNCTIONS[op.activation](product)
        for where, product in self._products(x, op.up, expert):
            out[where].mul_(product.clamp_(-7, 7).add_(1) if op.activation == "clamped_swiglu" else product)

    def _products(
        self, x: torch.Tensor, linear: Linear, expert: int = 0
    ) -> Iterator[tuple[tuple[slice, slice], torch.Tensor]]:
        """linear(x) in rectangles, each with its place in the whole."""
        weight = linear.weight
        tiles = self._tiles(weight, expert)
        for some in self._weight_slices(tile_count(weight.rows), weight.columns):
            columns = _rows_in(some, weight)
            matrix = self._dequantize(weight, tiles[some])[: columns.stop - columns.start]
            for rows in self._row_slices(len(x), len(matrix)):
                product = x[rows] @ matrix.T
                if linear.bias:
                    product += self.tensors[linear.bias.name][expert * weight.rows :][columns]
                yield (rows, columns), product
            del matrix  # before the next is made

    def _sequences(self) -> Iterator[tuple[int, slice]]:
        """Each sequence's index and rows."""
        first = 0
        for index, span in enumerate(self.step.spans):
            if first < self.count:
                yield index, slice(first, min(first + len(span.tokens), self.count))
            first += len(span.tokens)

    def _assignments(self, routing: Routing, width: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Each expert with some of the [row][used] pairs that chose it, few enough to copy their rows."""
        ids = self._rows(routing.ids, routing.router.used).view(-1)
        chosen = defaultdict(list)
        for pair, expert in enumerate(ids.tolist()):
            if expert >= 0:
                chosen[expert].append(pair)
        for expert, pairs in sorted(chosen.items()):
            for some in self._row_slices(len(pairs), width):
                yield expert, torch.tensor(pairs[some], device=ids.device)

    def _weight_slices(self, tiles: int, columns: int) -> Iterator[slice]:
        """Half the room is for the tiles being dequantized."""
        return slices(tiles, TILE_ROWS * columns * PEAK_BYTES_PER_WEIGHT, self.room_bytes // 2)

    def _row_slices(self, rows: int, width: int) -> Iterator[slice]:
        """The other half is for up to four such slices of float32 rows, and indices."""
        return slices(rows, 4 * width + 16, self.room_bytes // 10)

    def _dequantize(self, weight: Tensor, tiles: torch.Tensor) -> torch.Tensor:
        if weight.type not in self.dequantizers:
            self.dequantizers[weight.type] = Dequantizer(weight.weight_type, tiles.device)
        return self.dequantizers[weight.type](tiles)

    def _tiles(self, weight: Tensor, expert: int = 0) -> torch.Tensor:
        size = expert_bytes(weight)
        return self.tensors[weight.name][expert * size : (expert + 1) * size].view(
            tile_count(weight.rows), -1
        )

    def _rows(self, name: str, width: int) -> torch.Tensor:
        return self.tensors[name].view(-1)[: self.count * width].view(self.count, width)

    def _heads(self, name: str, heads: int, size: int) -> torch.Tensor:
        return self._rows(name, heads * size).view(self.count, heads, size)

    def _vector(self, tensor: Tensor | None) -> torch.Tensor | None:
        return self.tensors[tensor.name] if tensor else None

    def _field(self, field: Field) -> torch.Tensor:
        return self.tensors["step"][field.offset : field.end].view(field.shape)


def _rows_in(tiles: slice, weight: Tensor) -> slice:
    return slice(tiles.start * TILE_ROWS, min(tiles.stop * TILE_ROWS, weight.rows))


def _ranks(merits: torch.Tensor) -> torch.Tensor:
    """Indices by falling merit; of equals, the lower first."""
    return merits.sort(dim=-1, descending=True, stable=True).indices
