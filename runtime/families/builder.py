"""The one builder of every family's ModelSpec."""

from dataclasses import replace

from placement.spec import Head, Layer, Linear, ModelSpec, Predictor, Rope, Tensor
from probes.errors import ModelError
from runtime.families.design import Design
from runtime.families.feed_forward_builder import build_feed_forward
from runtime.families.mixer_builder import build_mixer
from runtime.families.tensor_source import LayerTensors, TensorSource


def build_spec(name: str, architecture: str, design: Design, source: TensorSource) -> ModelSpec:
    if design.delta and all(design.delta.recurrent):
        raise ModelError(f"{name} has no layer of full attention, which offload does not support")
    table_shape = (design.vocabulary, design.hidden_size)
    embedding, rope = _take(source, "token_embd.weight", *table_shape), _rope(design, source)
    layers = tuple(_layer(LayerTensors(design, source, index), rope) for index in range(design.layers))
    tied = design.tied and not source.has("output.weight")
    output = Linear(
        embedding if tied else _take(source, "output.weight", *table_shape),
        _take(source, "output.bias", design.vocabulary) if "output" in design.biased else None,
    )
    norm = _take(source, "output_norm.weight", design.hidden_size)
    return ModelSpec(
        name=name,
        architecture=architecture,
        trained_context=design.trained_context,
        norm_epsilon=design.norm_epsilon,
        embedding=embedding,
        layers=layers,
        head=Head(norm, output, design.logit_scale, design.logit_cap),
        embedding_scale=design.embedding_scale,
        residual_scale=design.residual_scale,
        predictor=_predictor(LayerTensors(design, source, design.layers), rope, norm),
    )


def _take(source: TensorSource, name: str, *shape: int) -> Tensor:
    return source.keep(name, source.view(name, shape))


def _rope(design: Design, source: TensorSource) -> Rope:
    def divided(role: str) -> Rope:
        return replace(design.rope, divisors=_take(source, f"{role}.weight", len(design.rope.frequencies)))

    if context := design.long_divisors_beyond:
        return replace(divided("rope_factors_short"), long=(context, divided("rope_factors_long")))
    return divided("rope_freqs") if design.rope_divisors else design.rope


def _layer(tensors: LayerTensors, rope: Rope) -> Layer:
    return Layer(build_mixer(tensors, rope), build_feed_forward(tensors))


def _predictor(tensors: LayerTensors, rope: Rope, head_norm: Tensor) -> Predictor | None:
    """Files keep it as one more layer, and some repeat the model's embedding and head for it."""
    design, hidden = tensors.design, tensors.design.hidden_size
    if not ((design.delta or design.latent) and tensors.has("nextn.eh_proj")):
        return None
    for role in ("nextn.embed_tokens", "nextn.shared_head_head"):
        tensors.source.discard(tensors.name(role))
    projection, norm = tensors.view("nextn.eh_proj", hidden, 2 * hidden), "nextn.shared_head_norm"
    return Predictor(
        embedding_norm=tensors.weight("nextn.enorm", hidden),
        hidden_norm=tensors.weight("nextn.hnorm", hidden),
        from_embedding=Linear(tensors.piece("nextn.eh_proj", "embedding", projection.columns(0, hidden))),
        from_hidden=Linear(tensors.piece("nextn.eh_proj", "hidden", projection.columns(hidden, hidden))),
        layer=_layer(tensors, rope),
        norm=tensors.weight(norm, hidden) if tensors.has(norm) else head_norm,
    )
