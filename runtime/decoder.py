"""The forward pass, written once for every model and device."""

from collections.abc import Iterator
from dataclasses import dataclass

from placement.memory import kv_name
from placement.spec import EMBEDDING, HEAD, Attention, FeedForward, ModelSpec, Part
from placement.step_layout import Rows
from probes.errors import ModelError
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

STREAMS = {Rows.TOKENS: "hidden", Rows.OUTPUTS: "outputs", Rows.LOGITS: "logits"}


@dataclass(frozen=True)
class Stage:
    """The operations of one part. Its result is the buffer STREAMS[leaves]."""

    part: Part
    operations: tuple[Operation, ...]
    leaves: Rows


def stages(spec: ModelSpec) -> Iterator[Stage]:
    """Every stage in order. The last, the head, is run once for each slice of the outputs."""
    check_runnable(spec)
    for part, block in spec.parts.items():
        if part == EMBEDDING:
            yield Stage(part, (Embed(spec.embedding, spec.embedding_scale, "hidden"),), Rows.TOKENS)
        elif part == HEAD:
            yield Stage(part, tuple(_head(spec)), Rows.LOGITS)
        elif isinstance(block, Attention):
            yield Stage(part, tuple(_attention(spec, block, kv_name(part))), Rows.TOKENS)
        elif isinstance(block, FeedForward):
            # Past the last attention, a token whose logits nobody wants affects nothing.
            rows = Rows.OUTPUTS if part.layer == len(spec.layers) - 1 else Rows.TOKENS
            yield Stage(part, tuple(_feed_forward(spec, block, rows)), rows)


def check_runnable(spec: ModelSpec) -> None:
    """Refuse a model that has a mechanism which the operations lack."""
    for layer in spec.layers:
        attention, feed_forward = layer.attention, layer.feed_forward
        expert_linears = (
            (feed_forward.gate, feed_forward.up, feed_forward.down) if feed_forward.router else ()
        )
        mechanisms = {
            "sliding-window attention": attention.window,
            "attention sinks": attention.sinks,
            "norms after attention and feed-forward": attention.post_norm or feed_forward.post_norm,
            f"the {feed_forward.activation} activation": feed_forward.activation != "silu",
            "expert biases": any(linear.bias for linear in expert_linears),
        }
        if missing := [name for name, used in mechanisms.items() if used]:
            raise ModelError(
                f"offload can plan this {spec.architecture} model but cannot run it: "
                f"it uses {', '.join(missing)}"
            )


def _attention(spec: ModelSpec, block: Attention, cache: str) -> Iterator[Operation]:
    rows, epsilon = Rows.TOKENS, spec.norm_epsilon
    yield Norm(rows, "hidden", block.norm, epsilon, "normed")
    yield Project(rows, "normed", ((block.query, "queries"), (block.key, "keys"), (block.value, "values")))
    yield Attend(block, spec.ropes.index(block.rope), epsilon, "queries", "keys", "values", cache, "attended")
    yield AddProduct(rows, "attended", block.output, spec.residual_scale, "hidden")


def _feed_forward(spec: ModelSpec, block: FeedForward, rows: Rows) -> Iterator[Operation]:
    stream, gated, routing = STREAMS[rows], "gated", None
    if rows == Rows.OUTPUTS:
        yield Gather(rows, "hidden", spec.hidden_size, stream)
    yield Norm(rows, stream, block.norm, spec.norm_epsilon, "normed")
    if block.router:
        gated, routing = "expert_gated", Routing(block.router, "expert_ids", "expert_weights")
        yield Project(rows, "normed", ((block.router.scores, "expert_scores"),))
        yield Route(rows, "expert_scores", routing)
    yield Gate(rows, "normed", block.gate, block.up, gated, routing)
    yield AddProduct(rows, gated, block.down, spec.residual_scale, stream, routing)


def _head(spec: ModelSpec) -> Iterator[Operation]:
    yield Gather(Rows.LOGITS, "outputs", spec.hidden_size, "hidden")
    yield Norm(Rows.LOGITS, "hidden", spec.head.norm, spec.norm_epsilon, "normed")
    yield Project(Rows.LOGITS, "normed", ((spec.head.output, "logits"),), spec.head.logit_scale)
