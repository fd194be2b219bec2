"""The launches of `Recur`."""

from dataclasses import fields

from placement.triton_scratch import CHUNK_TOKENS, PARTIALS
from runtime.gpu.triton_kernels import recurrence
from runtime.gpu.triton_kernels.launch import Launch, ceil_div, power_of_two
from runtime.operations import Recur

RECURRENT_TOKENS = 16  # a step of more runs in chunks
CONVOLVED_TOKENS = 16  # in one pass of the convolution's loop
# A program's columns of the state, and its warps. With no more threads than a key has dimensions, or wider
# blocks in chunks, Triton moves the state through shared memory or spills it.
BY_TOKEN, IN_CHUNKS = (32, 8), (16, 4)


def recur(launch: Launch, operation: Recur) -> None:
    tensors, layout, block = launch.tensors, launch.layout, operation.rule
    rule = recurrence.Rule(*(getattr(block, field.name) for field in fields(recurrence.Rule)))
    sequences = min(launch.tokens, launch.limits.parallel)
    where = layout.sequences.offset, layout.state_sources.offset, layout.state_targets.offset
    convolved, state = tensors[operation.convolved], tensors[operation.state]
    launch.on_grid(recurrence.convolve, 2 * rule.key_heads + rule.heads, 1, sequences)(
        *where, tensors[operation.inputs], tensors[block.convolution.name], float(operation.epsilon),
        state, convolved, rule, power_of_two(max(rule.key_size, rule.value_size)), CONVOLVED_TOKENS,
        num_warps=8,
    )  # fmt: skip

    names = operation.decays, block.decay_bias.name, block.decay_scale.name, operation.strengths
    gates, padded = tuple(tensors[name] for name in names), max(16, power_of_two(rule.key_size))
    systems, (columns, warps) = None, BY_TOKEN
    if launch.tokens > RECURRENT_TOKENS:
        systems, (columns, warps) = tensors[PARTIALS], IN_CHUNKS
        launch.on_grid(recurrence.solve_chunks, ceil_div(launch.tokens, CHUNK_TOKENS), rule.heads, sequences)(
            layout.sequences.offset, convolved, gates, systems, rule, padded, num_stages=1
        )
    launch.on_grid(recurrence.recur, ceil_div(rule.value_size, columns), rule.heads, sequences)(
        *where, convolved, gates, systems, state, tensors[operation.out], rule, padded, columns,
        num_warps=warps, num_stages=1,
    )  # fmt: skip
