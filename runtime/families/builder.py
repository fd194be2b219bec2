"""The one builder of every family's ModelSpec."""

from dataclasses import dataclass, replace
from math import prod
from typing import Protocol

from placement.spec import Attention, FeedForward, Head, Layer, Linear, ModelSpec, Rope, Router, Tensor
from probes.errors import ModelError
from runtime.families.design import Design


class TensorSource(Protocol):
    def has(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A bias comes back as one vector, whatever `shape` is."""


def build_spec(name: str, architecture: str, design: Design, tensors: TensorSource) -> ModelSpec:
    if design.heads % design.kv_heads:
        raise ModelError(f"{name} has {design.heads} heads, which {design.kv_heads} KV heads do not divide")
    if design.experts and design.experts.used > design.experts.count:
        raise ModelError(f"{name} uses {design.experts.used} experts a token but has {design.experts.count}")
    table_shape = (design.vocabulary, design.hidden_size)
    embedding = tensors.take("token_embd.weight", table_shape)
    rope = design.rope
    if design.rope_divisors:
        rope = replace(rope, divisors=tensors.take("rope_freqs.weight", (len(rope.frequencies),)))
    builders = (_LayerBuilder(design, tensors, index) for index in range(design.layers))
    layers = tuple(Layer(builder.attention(rope), builder.feed_forward()) for builder in builders)
    tied = design.tied and not tensors.has("output.weight")
    output = Linear(
        embedding if tied else tensors.take("output.weight", table_shape),
        tensors.take("output.bias", table_shape[:1]) if "output" in design.biased else None,
    )
    return ModelSpec(
        name=name,
        architecture=architecture,
        trained_context=design.trained_context,
        norm_epsilon=design.norm_epsilon,
        embedding=embedding,
        layers=layers,
        head=Head(tensors.take("output_norm.weight", (design.hidden_size,)), output, design.logit_scale),
        embedding_scale=design.embedding_scale,
        residual_scale=design.residual_scale,
        norm_offset=design.norm_offset,
    )


def spec_without_weights(
    name: str, architecture: str, design: Design, weight_type: str, expert_type: str | None = None
) -> ModelSpec:
    return build_spec(name, architecture, design, _AssumedTensors(weight_type, expert_type or weight_type))


@dataclass(frozen=True)
class _AssumedTensors:
    weight_type: str
    expert_type: str

    def has(self, name: str) -> bool:
        return False

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(".bias"):
            shape = (prod(shape),)
        return Tensor(name, self.expert_type if len(shape) == 3 else self.weight_type, shape)


@dataclass(frozen=True)
class _LayerBuilder:
    design: Design
    tensors: TensorSource
    index: int

    def attention(self, rope: Rope) -> Attention:
        design = self.design
        hidden, head_size = design.hidden_size, design.head_size
        query_size, kv_size = design.heads * head_size, design.kv_heads * head_size
        windows = design.windows if design.windows and design.windows.sliding[self.index] else None
        return Attention(
            norm=self._weight("attn_norm", hidden),
            query=self._linear("attn_q", query_size, hidden),
            key=self._linear("attn_k", kv_size, hidden),
            value=self._linear("attn_v", kv_size, hidden),
            output=self._linear("attn_output", hidden, query_size),
            heads=design.heads,
            kv_heads=design.kv_heads,
            head_size=head_size,
            scale=design.attention_scale or head_size**-0.5,
            rope=windows.rope if windows else rope,
            query_norm=self._weight("attn_q_norm", head_size) if design.head_norms else None,
            key_norm=self._weight("attn_k_norm", head_size) if design.head_norms else None,
            window=windows.size if windows else None,
            sinks=self._weight("attn_sinks", design.heads) if design.sinks else None,
            post_norm=self._weight("post_attention_norm", hidden) if design.post_norms else None,
        )

    def feed_forward(self) -> FeedForward:
        design, hidden = self.design, self.design.hidden_size
        stack: tuple[int, ...] = ()
        suffix, size, router = "", design.feed_forward_size, None
        if (experts := design.experts) and self.index not in experts.dense_layers:
            suffix, size, stack = "_exps", experts.size, (experts.count,)
            scores = self._linear("ffn_gate_inp", experts.count, hidden)
            router = Router(scores, experts.used, experts.normalized)
        return FeedForward(
            norm=self._weight(design.feed_forward_norm, hidden),
            gate=self._linear(f"ffn_gate{suffix}", *stack, size, hidden),
            up=self._linear(f"ffn_up{suffix}", *stack, size, hidden),
            down=self._linear(f"ffn_down{suffix}", *stack, hidden, size),
            activation=design.activation,
            router=router,
            post_norm=self._weight("post_ffw_norm", hidden) if design.post_norms else None,
        )

    def _weight(self, role: str, *shape: int) -> Tensor:
        return self.tensors.take(f"blk.{self.index}.{role}.weight", shape)

    def _linear(self, role: str, *shape: int) -> Linear:
        weight = self._weight(role, *shape)
        if role not in self.design.biased:
            return Linear(weight)
        return Linear(weight, self.tensors.take(f"blk.{self.index}.{role}.bias", shape[:-1]))
