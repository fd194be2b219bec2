"""Every operation in plain torch: the reference for other kernels, and the kernels of any torch device.

Work is cut into slices whose temporaries stay within the plan's "temporary" buffer.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from placement.gpu_scratch import expert_bytes, temporary_bytes
from placement.plan import PAGE_TOKENS, Plan
from placement.spec import Linear, Tensor
from placement.step_layout import Field, Rows
from placement.weight_types import TILE_ROWS, tile_count
from runtime.gpu.dequantize import PEAK_BYTES_PER_WEIGHT, Dequantizer
from runtime.gpu.operands import rows_of
from runtime.gpu.torch_attention import append, attend, rms_norm, rotate, slices
from runtime.operations import (
    AddProduct,
    Attend,
    Embed,
    Gate,
    Gather,
    Norm,
    Operation,
    Project,
    Route,
    Routing,
)
from runtime.step import Step


class TorchKernels:
    """Takes counts and spans from the `Step` in RAM, so its launches cannot be captured."""

    def __init__(self, plan: Plan):
        self._room_bytes = temporary_bytes(plan.spec)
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
            case Project():
                launch.project(operation)
            case Attend():
                launch.attend(operation)
            case Route():
                launch.route(operation)
            case Gate():
                launch.gate(operation)
            case AddProduct():
                launch.add_product(operation)
            case _:
                raise NotImplementedError(type(operation).__name__)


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

    def gather(self, op: Gather) -> None:
        layout = self.step.layout
        index = self._field(layout.output_rows if op.rows == Rows.OUTPUTS else layout.logit_rows)
        source = self.tensors[op.x].view(-1, op.width)
        torch.index_select(source, 0, index[: self.count], out=self._rows(op.out, op.width))

    def norm(self, op: Norm) -> None:
        width = op.weight.elements
        x, out = self._rows(op.x, width), self._rows(op.out, width)
        for rows in self._row_slices(self.count, width):
            rms_norm(x[rows], self.tensors[op.weight.name], op.epsilon, out[rows])

    def project(self, op: Project) -> None:
        for linear, name in op.targets:
            out = self._rows(name, linear.weight.rows)
            for where, product in self._products(self._rows(op.x, linear.weight.columns), linear):
                out[where] = product.mul_(op.scale)

    def attend(self, op: Attend) -> None:
        block, layout, cache = op.attention, self.step.layout, self.tensors[op.cache]
        assert op.keys and op.values
        width = block.heads * block.head_size
        queries, keys, values, out = (
            self._rows(name, heads * block.head_size).view(self.count, heads, -1)
            for name, heads in (
                (op.queries, block.heads),
                (op.keys, block.kv_heads),
                (op.values, block.kv_heads),
                (op.out, block.heads),
            )
        )
        rotations = self._field(layout.rotations).view(torch.float32)[:, op.rope_index]
        positions, sequences = self._field(layout.positions), self._field(layout.sequences)
        page_tables = self._field(layout.page_tables)
        for rows in self._row_slices(self.count, width):
            for heads, norm in ((queries[rows], block.query_norm), (keys[rows], block.key_norm)):
                if norm:
                    rms_norm(heads, self.tensors[norm.name], op.epsilon, heads)
                rotate(heads, block, rotations[rows])
            pages = page_tables[sequences[rows], positions[rows] // PAGE_TOKENS]
            append(cache, keys[rows], values[rows], pages, positions[rows] % PAGE_TOKENS)
        first = 0
        for index, span in enumerate(self.step.spans):
            own = slice(first, first + len(span.tokens))
            for rows in self._row_slices(len(queries[own]), max(width, block.heads * PAGE_TOKENS)):
                position, table = span.position + rows.start, page_tables[index]
                out[own][rows] = attend(
                    queries[own][rows], position, cache, table, block, self.room_bytes // 2
                )
            first = own.stop

    def route(self, op: Route) -> None:
        router = op.routing.router
        scores = self._rows(op.scores, router.scores.weight.rows)
        ids, weights = self._rows(op.routing.ids, router.used), self._rows(op.routing.weights, router.used)
        for rows in self._row_slices(self.count, 3 * scores.shape[1]):
            ranked, order = scores[rows].sort(dim=-1, descending=True, stable=True)
            ids[rows] = order[:, : router.used]
            weights[rows] = ranked[:, : router.used if router.normalized else None].softmax(-1)[
                :, : router.used
            ]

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

    def _gate(self, op: Gate, x: torch.Tensor, out: torch.Tensor, expert: int) -> None:
        for where, product in self._products(x, op.gate, expert):
            out[where] = torch.nn.functional.silu(product, inplace=True)
        for where, product in self._products(x, op.up, expert):
            out[where].mul_(product)

    def _products(
        self, x: torch.Tensor, linear: Linear, expert: int = 0
    ) -> Iterator[tuple[tuple[slice, slice], torch.Tensor]]:
        """linear(x) in rectangles, each with its place in the whole."""
        weight = linear.weight
        tiles = self._tiles(weight, expert)
        for some in self._weight_slices(tile_count(weight.rows), weight.columns):
            columns = slice(some.start * TILE_ROWS, min(some.stop * TILE_ROWS, weight.rows))
            matrix = self._dequantize(weight, tiles[some])[: columns.stop - columns.start]
            for rows in self._row_slices(len(x), len(matrix)):
                product = x[rows] @ matrix.T
                if linear.bias:
                    product += self.tensors[linear.bias.name][columns]
                yield (rows, columns), product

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
        """Half the room is for the tiles being dequantized and the float32 ones before them."""
        return slices(tiles, TILE_ROWS * columns * (PEAK_BYTES_PER_WEIGHT + 4), self.room_bytes // 2)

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

    def _field(self, field: Field) -> torch.Tensor:
        return self.tensors["step"][field.offset : field.end].view(field.shape)
