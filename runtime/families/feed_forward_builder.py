"""Builds what stands second in a layer: a dense feed-forward or experts, and whatever follows them."""

from dataclasses import replace

from placement.spec import FeedForward, LayerEmbedding, Linear, Router, SharedExpert, Tensor
from probes.errors import ModelError
from runtime.checkpoint import Change
from runtime.families.design import Experts
from runtime.families.tensor_source import LayerTensors


def build_feed_forward(layer: LayerTensors) -> FeedForward:
    design, hidden = layer.design, layer.design.hidden_size
    size = design.feed_forward_sizes[layer.index] if design.feed_forward_sizes else design.feed_forward_size
    norm = layer.weight(design.feed_forward_norm, hidden)
    experts = design.experts
    if not experts or layer.index in experts.dense_layers:
        block = FeedForward(norm, *_matrices(layer, "", size))
    elif experts.beside_dense:
        post_norms = layer.weight("post_ffw_norm_1", hidden), layer.weight("post_ffw_norm_2", hidden)
        shared = SharedExpert(*_matrices(layer, "", size), norm=norm, post_norms=post_norms)
        block = _mixture(layer, experts, layer.weight("pre_ffw_norm_2", hidden), shared)
    else:
        block = _mixture(layer, experts, norm, _shared_expert(layer, experts))
    return replace(
        block,
        activation=design.activation,
        post_norm=layer.weight("post_ffw_norm", hidden) if design.post_norms else None,
        layer_embedding=_layer_embedding(layer) if design.layer_embedding_size else None,
        stream_scale=layer.weight("layer_output_scale", 1) if design.stream_scales else None,
    )


def _matrices(layer: LayerTensors, suffix: str, size: int, *stack: int) -> tuple[Linear, Linear, Linear]:
    hidden = layer.design.hidden_size
    return (
        layer.linear(f"ffn_gate{suffix}", *stack, size, hidden),
        layer.linear(f"ffn_up{suffix}", *stack, size, hidden),
        layer.linear(f"ffn_down{suffix}", *stack, hidden, size),
    )


def _mixture(layer: LayerTensors, experts: Experts, norm: Tensor, shared: SharedExpert | None) -> FeedForward:
    stacks = _matrices(layer, "_exps", experts.size, experts.count)
    return FeedForward(norm, *stacks, router=_router(layer, experts), shared=shared)


def _shared_expert(layer: LayerTensors, experts: Experts) -> SharedExpert | None:
    if not experts.shared_size:
        return None
    hidden = layer.design.hidden_size
    weighting = layer.linear("ffn_gate_inp_shexp", 1, hidden) if experts.shared_weighted else None
    return SharedExpert(*_matrices(layer, "_shexp", experts.shared_size), weighting)


def _router(layer: LayerTensors, experts: Experts) -> Router:
    hidden, groups = layer.design.hidden_size, experts.groups if experts.groups_used < experts.groups else 1
    group_size, groups_used = experts.count // groups, min(experts.groups_used, groups)
    if groups > 1 and not (experts.sigmoid and experts.count % groups == 0 and group_size > 1):
        raise ModelError(
            f"offload does not support this model's way of routing in {groups} groups of experts"
        )
    if experts.used > (choice := group_size * groups_used):
        raise ModelError(f"the model uses {experts.used} experts a token but has {choice} to choose from")
    router = Router(
        layer.linear("ffn_gate_inp", experts.count, hidden),
        experts.used,
        experts.normalized,
        experts.sigmoid,
        layer.bias("exp_probs_b", experts.count) if experts.sigmoid else None,
        groups,
        groups_used,
        scale=experts.scale,
    )
    if not experts.beside_dense:
        return router
    norm = layer.view("router_norm", hidden).changed(Change(scale=hidden**-0.5))
    return replace(
        router,
        norm=layer.source.keep(layer.name("router_norm"), norm),
        expert_scales=layer.weight("expert_scales", experts.count),
    )


def _layer_embedding(layer: LayerTensors) -> LayerEmbedding:
    """Files hold one table and one projection for all layers; each layer takes its share along."""
    design, source = layer.design, layer.source
    hidden, size = design.hidden_size, design.layer_embedding_size
    first, width = layer.index * size, design.layers * size
    table = source.view("per_layer_token_embd.weight", (design.vocabulary, width)).columns(first, size)
    projection = source.view("per_layer_model_proj.weight", (width, hidden)).rows(first, size)
    norm = source.view("per_layer_proj_norm.weight", (size,))
    return LayerEmbedding(
        table=source.keep(f"per_layer_token_embd.weight:{layer.index}", table),
        table_scale=size**0.5,
        projection=Linear(source.keep(f"per_layer_model_proj.weight:{layer.index}", projection)),
        norm=source.keep(f"per_layer_proj_norm.weight:{layer.index}", norm),
        gate=layer.linear("inp_gate", size, hidden),
        output=layer.linear("proj", hidden, size),
        post_norm=layer.weight("post_norm", hidden),
    )
