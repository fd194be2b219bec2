"""Turns an operation into launches, whose grids depend only on the plan and the padded count of tokens."""

from collections.abc import Mapping
from typing import assert_never

import torch

from placement.plan import Plan
from placement.spec import Linear
from placement.step_layout import Rows, step_layout
from runtime.gpu.operands import rows_of
from runtime.gpu.triton_kernels import routing, rowwise
from runtime.gpu.triton_kernels.attention_launches import attend
from runtime.gpu.triton_kernels.launch import ROW_BLOCK, Launch, ceil_div, power_of_two
from runtime.gpu.triton_kernels.product_launches import multiply
from runtime.gpu.triton_kernels.recurrence_launches import recur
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


class TritonKernels:
    def __init__(self, plan: Plan) -> None:
        self._limits = plan.limits
        self._layout = step_layout(plan.spec, plan.limits)

    def launch(
        self, operation: Operation, tensors: Mapping[str, torch.Tensor], step: Step, tokens: int
    ) -> None:
        layout = self._layout
        launch = Launch(tensors, rows_of(operation), tokens, layout, self._limits)
        match operation:
            case Embed(table, scale, out):
                launch.on_grid(rowwise.embed, tokens, ceil_div(table.columns, ROW_BLOCK))(
                    layout.token_ids.offset, tensors[table.name], table.columns, float(scale),
                    tensors[out], table.weight_type, ROW_BLOCK, num_warps=1,
                )  # fmt: skip
            case Gather(rows, x, width, out):
                index = layout.output_rows if rows == Rows.OUTPUTS else layout.logit_rows
                launch.on_grid(rowwise.gather, tokens, ceil_div(width, ROW_BLOCK))(
                    index.offset, tensors[x], width, tensors[out], ROW_BLOCK
                )
            case Norm(_, x, weight, epsilon, out, heads, add):
                padded = power_of_two(weight.elements)
                runs = ceil_div(ROW_BLOCK, padded)
                launch.on_grid(rowwise.norm, ceil_div(tokens * heads, runs))(
                    heads, tensors[x], tensors[weight.name], weight.elements, float(epsilon), int(add),
                    tensors[out], runs, padded, num_warps=8,
                )  # fmt: skip
            case Activate(_, x, function, width, out, times, scale, factor, broadcast):
                launch.on_grid(rowwise.activate, ceil_div(tokens * width, ROW_BLOCK))(
                    tensors[x], launch.optional(times), launch.optional(factor), width, float(scale),
                    tensors[out], function, broadcast, ROW_BLOCK,
                )  # fmt: skip
            case Route(_, scores, Routing(router, ids, weights)):
                size = router.scores.weight.rows // router.groups
                launch.on_grid(routing.route, tokens)(
                    tensors[scores], *map(launch.optional, (router.choice_bias, router.expert_scales)),
                    tensors[ids], tensors[weights], router.used, router.normalized, router.sigmoid,
                    router.groups_used, router.groups, power_of_two(router.groups), size, power_of_two(size),
                    num_warps=1,
                )  # fmt: skip
            case Attend():
                attend(launch, operation)
            case Recur():
                recur(launch, operation)
            case Project(_, x, targets, scale):
                for name in dict.fromkeys(linear.weight.type for linear, _ in targets):
                    alike = [target for target in targets if target[0].weight.type == name]
                    for first in range(0, len(alike), 3):
                        multiply(launch, x, alike[first : first + 3], scale)
            case ProjectHeads(x, weight, out):
                multiply(launch, x, [(Linear(weight), out)])
            case Gate(_, x, gate, up, out, chosen, activation):
                multiply(launch, x, [(gate, out), (up, out)], 1.0, chosen, activation)
            case AddProduct(_, x, linear, scale, out, chosen):
                multiply(launch, x, [(linear, out)], scale, chosen, add=True)
            case _:
                assert_never(operation)
