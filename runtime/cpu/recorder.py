"""Translates operations into a program for the team: kernel addresses, each with a record of arguments."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from placement.cpu_scratch import SLAB_RECORD_BYTES, SPAN_TOKENS, operand_name, operand_stride, padded_head
from placement.plan import Plan
from placement.spec import Linear, Tensor
from placement.step_layout import Field, Rows, step_layout
from placement.weight_types import SLAB, tile_count
from probes.errors import ModelError
from runtime.cpu import attention, bands, embedding, products, routing, rows
from runtime.cpu.compiler import callback
from runtime.cpu.generated import attention_kernel, product_kernel
from runtime.cpu.lowerings import Lowering
from runtime.cpu.weight_reader import byte_range, panel_slab_bytes, takes_centres, term_count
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


class Program:
    def __init__(
        self, plan: Plan, addresses: Mapping[str, int], lowering: Lowering, operations: Sequence[Operation]
    ):
        self._limits, self._layout = plan.limits, step_layout(plan.spec, plan.limits)
        self._addresses, self._lowering = addresses, lowering
        self._records: list[np.ndarray] = []  # kernels hold their addresses
        self._entries: list[tuple[int, int]] = []
        self._operands: dict[str, np.ndarray] = {}  # of the latest writer of each buffer
        for operation in operations:
            self._add(operation)
        self.entries = np.array([*self._entries, (0, 0)], np.int64)

    def _add(self, operation: Operation) -> None:
        match operation:
            case Embed():
                self._embed(operation)
            case Gather(kind, x, width, out):
                indices = self._layout.output_rows if kind == Rows.OUTPUTS else self._layout.logit_rows
                self._copy(kind, x, self._written(out, width, plain=True), indices=self._field(indices))
            case Norm(kind, x, weight, epsilon, out):
                target = self._written(out, weight.columns, plain=True)
                self._copy(kind, x, target, weight=self._tensor(weight), epsilon=epsilon)
            case Project(kind, x, targets, scale):
                self._product(products.STORE, kind, x, targets, None, scale=scale)
            case Attend():
                self._attend(operation)
            case Route(kind, scores, Routing(router, ids, weights)):
                record = routing.ROUTE(
                    count=self._count(kind), scores=self._addresses[scores], experts=router.scores.weight.rows,
                    used=router.used, normalized=router.normalized, ids=self._addresses[ids],
                    weights=self._addresses[weights],
                )  # fmt: skip
                self._call(record, routing.route_rows)
            case Gate(kind, x, gate, up, out, routed):
                target = self._written(out, gate.weight.rows, plain=False)
                self._product(products.GATE, kind, x, ((gate, None), (up, None)), routed, out=target)
            case AddProduct(kind, x, linear, scale, out, routed):
                self._product(products.ADD, kind, x, ((linear, out),), routed, scale=scale)

    def _call(self, record: np.ndarray, *kernels: Callable[..., int]) -> None:
        address = self._keep(record)
        self._entries += [(callback(kernel, 4).address, address) for kernel in kernels]

    def _keep(self, record: np.ndarray) -> int:
        self._records.append(record)
        return record.ctypes.data

    def _field(self, field: Field) -> int:
        return self._addresses["step"] + 4 * field.offset

    def _count(self, kind: Rows) -> int:
        return self._field(self._layout.counts) + 4 * kind

    def _tensor(self, tensor: Tensor | None) -> int:
        return self._addresses[tensor.name] if tensor else 0

    def _written(self, name: str, columns: int, plain: bool) -> int:
        """The operand that an operation writes. Its readers, recorded later, add the forms that they need."""
        self._operands[name] = rows.OPERAND(columns=columns, plain=self._addresses[name] if plain else 0)
        return self._keep(self._operands[name])

    def _read(self, kind: Rows, name: str, readers: Sequence[Tensor], rows_per_count: int) -> int:
        columns = readers[0].columns
        if name not in self._operands:  # it comes from outside this program
            self._copy(kind, name, self._written(name, columns, plain=False), rows_per_count=rows_per_count)
        operand = self._operands[name]
        for kind_read in (reader.weight_type for reader in readers):
            quantized = kind_read.quantized
            if quantized:  # centred only if every such reader takes it so
                operand["centred"] = takes_centres(kind_read) and (operand["centred"] or not operand["codes"])
            form, stride = ("codes", "code_stride") if quantized else ("floats", "float_stride")
            operand[form] = self._addresses[operand_name(name, quantized)]
            operand[stride] = operand_stride(columns, quantized)
        return operand.ctypes.data

    def _copy(self, kind: Rows, x: str, out: int, rows_per_count: int = 1, **fields: float) -> None:
        record = rows.COPY(
            count=self._count(kind), rows_per_count=rows_per_count, x=self._addresses[x], out=out, **fields
        )
        self._call(record, rows.copy_rows)

    def _matrix(self, linear: Linear, out: str | None) -> np.ndarray:
        weight, kind, lowering = linear.weight, linear.weight.weight_type, self._lowering
        slabs, blocks = kind.block // SLAB, weight.columns // kind.block
        most_blocks = bands.CHUNK_COLUMNS // (kind.block if kind.quantized else kind.file_block_bytes // 2)
        return bands.MATRIX(
            weights=self._tensor(weight),
            bias=self._tensor(linear.bias),
            out=self._addresses[out] if out else 0,
            rows=weight.rows,
            tiles=tile_count(weight.rows),
            tile_bytes=kind.tile_bytes(weight.columns),
            blocks=blocks,
            block_bytes=kind.tile_block_bytes,
            quantized=kind.quantized,
            stream_blocks=max(1, round(bands.STREAM_BYTES / kind.tile_block_bytes)),
            chunk_blocks=-(-blocks // -(-blocks // most_blocks)),  # chunks of equal size
            block_input_bytes=slabs * SLAB_RECORD_BYTES if kind.quantized else 4,
            step_bytes=kind.tile_block_bytes // (slabs or 1),
            kernel=product_kernel(kind, lowering),
            packed_tokens=len(lowering.packed_tile if kind.quantized else lowering.float_tile),
            panel_tokens=lowering.panel_tile[0],
        )

    def _product(
        self, action: int, kind: Rows, x: str, targets: Sequence[tuple[Linear, str | None]], routed: Routing | None,
        **fields: Any,
    ) -> None:  # fmt: skip
        weights = [linear.weight for linear, _ in targets]
        if routed:
            fields |= {
                "experts": weights[0].experts,
                "used": routed.router.used,
                "ids": self._addresses[routed.ids],
                "expert_weights": self._addresses[routed.weights],
                "groups": self._addresses["expert_groups"],
            }
        operand = self._read(kind, x, weights, routed.router.used if routed and action == products.ADD else 1)
        matrices = self._keep(np.concatenate([self._matrix(linear, out) for linear, out in targets]))
        record = products.PRODUCT(
            action=action,
            count=self._count(kind),
            x=operand,
            matrices=matrices,
            matrix_count=len(targets),
            **fields,
        )
        self._call(record, products.multiply)

    def _embed(self, operation: Embed) -> None:
        kind = operation.table.weight_type
        record = embedding.EMBED(
            count=self._count(Rows.TOKENS),
            token_ids=self._field(self._layout.token_ids),
            matrix=self._keep(self._matrix(Linear(operation.table), operation.out)),
            columns=operation.table.columns,
            item=-2 if kind.name == "BF16" else kind.file_block_bytes,
            scale=operation.scale,
        )
        if kind.quantized:
            bias, largest = byte_range(kind, self._lowering)
            record[["terms", "group", "has_min"]] = term_count(kind), kind.group, kind.has_min
            record[["bias", "signed", "slab_bytes"]] = bias, largest is None, panel_slab_bytes(kind)
        self._call(record, embedding.embed_rows)

    def _attend(self, operation: Attend) -> None:
        block, layout, addresses = operation.attention, self._layout, self._addresses
        if block.head_size > attention.LARGEST_HEAD or block.heads > attention.BLOCK_ROWS * block.kv_heads:
            raise ModelError(
                f"attention heads are limited to {attention.LARGEST_HEAD} values, and to {attention.BLOCK_ROWS} "
                f"for each KV head; this model has {block.head_size} and {block.heads // block.kv_heads}"
            )
        _, ropes, _, most_pairs = layout.rotations.shape
        record = attention.ATTENTION(
            count=self._count(Rows.TOKENS),
            positions=self._field(layout.positions),
            sequences=self._field(layout.sequences),
            page_tables=self._field(layout.page_tables),
            table_pages=self._limits.sequence_pages,
            rotations=self._field(layout.rotations) + 8 * most_pairs * operation.rope_index,
            rotation_stride=8 * most_pairs * ropes,
            pair_stride=4 * most_pairs,
            pairs=len(block.rope.frequencies),
            interleaved=block.rope.interleaved,
            heads=block.heads,
            kv_heads=block.kv_heads,
            size=block.head_size,
            padded=padded_head(block.head_size),
            queries=addresses[operation.queries],
            keys=addresses[operation.keys],
            values=addresses[operation.values],
            query_norm=self._tensor(block.query_norm),
            key_norm=self._tensor(block.key_norm),
            cache=addresses[operation.cache],
            kernel=attention_kernel(block.head_size, self._lowering),
            tile_rows=len(self._lowering.float_tile),
            attended=addresses[operation.out],
            out=self._written(operation.out, block.heads * block.head_size, plain=False),
            partials=addresses["attention_partials"],
            context_spans=-(-self._limits.context // SPAN_TOKENS),
            heads_per_unit=math.lcm(block.head_size, 8 * SLAB) // block.head_size,
            blocks=addresses["query_blocks"],
            epsilon=operation.epsilon,
            scale=block.scale * math.log2(math.e),  # the softmax is taken in base 2
        )
        self._call(record, attention.append, attention.attend, attention.gather_heads)
