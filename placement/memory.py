"""The allocation list: which buffers a device needs for the parts placed on it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from placement import cpu_scratch, gpu_scratch
from placement.kv_types import KV_TYPES
from placement.plan import CPU, PAGE_TOKENS, Buffer, DevicePlan, Limits, Plan
from placement.spec import (
    HEAD,
    Attention,
    Block,
    DeltaRule,
    FeedForward,
    Head,
    ModelSpec,
    Part,
    Predictor,
    Tensor,
    tensors_of,
)
from placement.step_layout import step_layout

PREDICTOR_KV = "kv.predictor"
DRAFT_CONTEXT, DRAFT_SEQUENCES = 2048, 4  # what a drafter holds; more requests than that gain by batching


def weight_buffer(tensor: Tensor) -> Buffer:
    if tensor.is_vector:
        return Buffer(tensor.name, "weights", "float32", tensor.shape)
    return Buffer(tensor.name, "weights", "uint8", (tensor.packed_bytes,))


def kv_name(part: Part) -> str:
    return f"kv.{part.layer}"


def kv_pages(attention: Attention, limits: Limits) -> int:
    return limits.window_pages(attention.window) if attention.window else limits.pages


def kv_buffer(part: Part, attention: Attention, limits: Limits) -> Buffer:
    """[page][kv head][values, keys]. In f16, values are [token][dimension] and keys [dimension][token].

    A latent layer's values are longer than its keys, so the two share the last axis: [page][1][1][both].
    """
    kv_type = KV_TYPES[limits.kv_type]
    halves, page_bytes = 2, PAGE_TOKENS * kv_type.head_bytes(attention.head_size)
    if attention.latent:
        halves, page_bytes = 1, page_bytes + PAGE_TOKENS * kv_type.head_bytes(attention.value_size)
    shape = (kv_pages(attention, limits), attention.kv_heads, halves)
    if limits.kv_type == "f16":
        return Buffer(kv_name(part), "kv", "float16", (*shape, page_bytes // 2))
    return Buffer(kv_name(part), "kv", "uint8", (*shape, page_bytes))


def state_name(part: Part) -> str:
    return f"state.{part.layer}"


def state_buffer(part: Part, rule: DeltaRule, limits: Limits) -> Buffer:
    return Buffer(state_name(part), "state", "float32", (limits.state_slots, rule.state_floats))


def part_buffers(part: Part, block: Block, limits: Limits) -> Iterator[Buffer]:
    """What a part brings along wherever it goes."""
    yield from map(weight_buffer, tensors_of(block))
    if isinstance(block, Attention) and block.cache_layer is None:
        yield kv_buffer(part, block, limits)
    elif isinstance(block, DeltaRule):
        yield state_buffer(part, block, limits)


def predictor_limits(limits: Limits) -> Limits:
    """The sizes of the predictor's own KV."""
    context, parallel = min(limits.context, DRAFT_CONTEXT), min(limits.parallel, DRAFT_SEQUENCES)
    return replace(limits, context=context, parallel=parallel, kv_tokens=None)


def _predictor_needs(predictor: Predictor, limits: Limits) -> tuple[list[Buffer], list[Block]]:
    """Its weights and KV, and blocks that need the same scratch."""
    attention, linears = predictor.layer.attention, (predictor.from_embedding, predictor.from_hidden)
    assert isinstance(attention, Attention)
    cache = replace(kv_buffer(HEAD, attention, predictor_limits(limits)), name=PREDICTOR_KV)
    joining = FeedForward(predictor.norm, *linears, predictor.from_hidden)
    return [*map(weight_buffer, tensors_of(predictor)), cache], [
        joining,
        attention,
        predictor.layer.feed_forward,
    ]


def activation_buffers(spec: ModelSpec, block: Block, limits: Limits) -> Iterator[Buffer]:
    """The rows that a part's operations pass between them. Parts on one device share these by name."""

    def rows(name: str, width: int, count: int = limits.chunk, dtype: str = "float32") -> Buffer:
        return Buffer(name, "scratch", dtype, (count, width))

    yield rows("normed", spec.hidden_size)
    if spec.carries_embedding:
        yield rows("embedded", spec.hidden_size)
    yield from (rows(name, width) for name, width in _token_widths(spec, block) if width)
    match block:
        case FeedForward(router=router) if router:
            yield rows("expert_ids", router.used, dtype="int32")
            yield rows("expert_gated", block.gate.weight.rows, limits.chunk * router.used)
        case Head():
            yield rows("logits", spec.vocabulary, limits.logit_rows)


def _token_widths(spec: ModelSpec, block: Block) -> Iterator[tuple[str, int]]:
    """The float32 buffers with a row for each token. A name may come twice."""
    if isinstance(block, Attention | FeedForward) and block.post_norm:
        yield "branch", spec.hidden_size
    match block:
        case Attention():
            yield "queries", block.heads * block.head_size
            yield "keys", block.kv_heads * block.head_size
            yield "values", block.kv_heads * block.value_size
            yield "attended", block.heads * block.value_size
            yield "gates", block.gate.weight.rows if block.gate else 0
            if latent := block.latent:
                yield "low_queries", latent.query_down.weight.rows if latent.query_down else 0
                yield "content_queries", latent.content_query.weight.rows
                yield "latent_queries", block.heads * block.value_size
                yield "expanded", block.output.weight.columns
        case DeltaRule():
            yield from dict.fromkeys(("queries", "convolved"), block.channels).items()
            yield from dict.fromkeys(("keys", "values"), block.heads).items()
            yield from dict.fromkeys(("gates", "attended"), block.heads * block.value_size).items()
        case FeedForward(router=router, shared=shared):
            if router:
                yield "expert_scores", block.gate.weight.experts
                yield "expert_weights", router.used
            else:
                yield "gated", block.gate.weight.rows
            if shared:
                yield "gated", shared.gate.weight.rows
                yield "gates", 1 if shared.weighting else 0
                yield "expert_sum", spec.hidden_size if shared.post_norms else 0
            if own := block.layer_embedding:
                yield from dict.fromkeys(("queries", "keys", "gates"), own.table.columns).items()
                yield "branch", spec.hidden_size


def scratch_buffers(
    spec: ModelSpec, device: str, blocks: Iterable[Block], limits: Limits, cpu_blocks: Iterable[Block] = ()
) -> list[Buffer]:
    """Everything on a device besides its parts' own weights and KV. An idle GPU needs nothing."""
    blocks = list(blocks)
    predictor_buffers: list[Buffer] = []
    if limits.predictor and spec.predictor and any(isinstance(block, Head) for block in blocks):
        predictor_buffers, predictor_blocks = _predictor_needs(spec.predictor, limits)
        blocks += predictor_blocks
    if device == CPU:
        # What crosses between devices passes through the CPU's buffer of the same name, logits included.
        wanted = [*activation_buffers(spec, spec.head, limits), *cpu_scratch.buffers(spec, blocks, limits)]
    else:
        wanted = list(gpu_scratch.offload_buffers(spec, device, cpu_blocks, limits))
        if not wanted and not blocks:
            return []
        if blocks:
            wanted += gpu_scratch.buffers(spec, blocks, limits)
    wanted += [
        *predictor_buffers,
        Buffer("step", "scratch", "int32", (step_layout(spec, limits).words,)),
        Buffer("hidden", "scratch", "float32", (limits.chunk, spec.hidden_size)),
        Buffer("outputs", "scratch", "float32", (limits.chunk, spec.hidden_size)),
    ]
    for block in blocks:
        wanted += activation_buffers(spec, block, limits)
    return list({buffer.name: buffer for buffer in sorted(wanted, key=lambda b: b.size_bytes)}.values())


def allocate(
    spec: ModelSpec, limits: Limits, placement: Mapping[Part, str], budgets: Mapping[str, int]
) -> Plan:
    """The plan for a given placement. A GPU that neither holds a part nor helps the CPU is left out."""
    cpu_blocks = [block for part, block in spec.parts.items() if placement[part] == CPU]
    devices = []
    for device, budget_bytes in budgets.items():
        parts = {part: block for part, block in spec.parts.items() if placement[part] == device}
        if scratch := scratch_buffers(spec, device, parts.values(), limits, cpu_blocks):
            own = (buffer for part, block in parts.items() for buffer in part_buffers(part, block, limits))
            devices.append(DevicePlan(device, budget_bytes, (*dict.fromkeys(own), *scratch)))
    if len(devices) > 1:
        libraries = gpu_scratch.HOST_LIBRARIES
        devices = [replace(it, buffers=(*it.buffers, libraries)) if it.name == CPU else it for it in devices]
    return Plan(spec, limits, placement, tuple(devices))
