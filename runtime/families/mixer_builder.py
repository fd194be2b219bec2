"""Builds what stands first in a layer: attention in its several forms, or the gated delta rule."""

from dataclasses import replace

from placement.spec import Attention, DeltaRule, Latent, Linear, Mixer, Rope
from probes.errors import ModelError
from runtime.checkpoint import Change
from runtime.families.design import DeltaLayers, LatentSizes
from runtime.families.tensor_source import LayerTensors


def build_mixer(layer: LayerTensors, rope: Rope) -> Mixer:
    design = layer.design
    if design.delta and layer.index < design.layers and design.delta.recurrent[layer.index]:
        return _delta_rule(layer, design.delta)
    return _latent_attention(layer, design.latent, rope) if design.latent else _attention(layer, rope)


def _attention(layer: LayerTensors, rope: Rope) -> Attention:
    design, cache_layer = layer.design, _cache_layer(layer)
    hidden, heads, kv_heads, size = design.hidden_size, design.heads, design.kv_heads, design.head_size
    windows = design.windows if design.windows and design.windows.sliding[layer.index] else None
    if windows:
        rope, kv_heads, size = windows.rope or rope, windows.kv_heads or kv_heads, windows.head_size or size
    _check_groups(heads, kv_heads)
    query, key, value, gate = _projections(layer, heads, kv_heads, size, cache_layer is None, bool(windows))
    attention = Attention(
        norm=layer.weight("attn_norm", hidden),
        query=query,
        key=key,
        value=value,
        output=layer.linear("attn_output", hidden, heads * size),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=design.attention_scale or size**-0.5,
        rope=rope,
        query_norm=layer.weight("attn_q_norm", size) if design.head_norms else None,
        key_norm=layer.weight("attn_k_norm", size) if design.head_norms and key else None,
        window=windows.size if windows else None,
        sinks=layer.weight("attn_sinks", heads) if design.sinks else None,
        post_norm=layer.weight("post_attention_norm", hidden) if design.post_norms else None,
        gate=gate,
        cache_layer=cache_layer,
    )
    if design.value_norm and key:
        ones = layer.view("attn_k_norm", size).changed(Change(scale=0, shift=1))
        return replace(attention, value_norm=layer.piece("attn_k_norm", "ones", ones))
    return attention


def _projections(
    layer: LayerTensors, heads: int, kv_heads: int, size: int, caches: bool, sliding: bool
) -> tuple[Linear, Linear | None, Linear | None, Linear | None]:
    """Query, key, value and gate."""
    design, hidden, kv_rows, gate = layer.design, layer.design.hidden_size, kv_heads * size, None
    if layer.has("attn_qkv", design.fused_attention) and not design.gated_attention:
        query, key, value = layer.split("attn_qkv", hidden, query=heads * size, key=kv_rows, value=kv_rows)
        return (query, key, value, None) if caches else (query, None, None, None)
    if design.gated_attention:
        query, gate = layer.split("attn_q", hidden, heads, query=size, gate=size)
    else:
        query = layer.linear("attn_q", heads * size, hidden)
    if not caches:
        for role in ("attn_k", "attn_v", "attn_k_norm"):
            layer.source.discard(layer.name(role))
        return query, None, None, gate
    key, own_values = layer.linear("attn_k", kv_rows, hidden), sliding or not design.keys_as_values
    return query, key, layer.linear("attn_v", kv_rows, hidden) if own_values else None, gate


def _cache_layer(layer: LayerTensors) -> int | None:
    design = layer.design
    caching = design.layers - design.shared_kv_layers
    if not (design.windows and caching <= layer.index < design.layers):
        return None
    kinds = design.windows.sliding
    alike = [index for index in range(caching) if kinds[index] == kinds[layer.index]]
    if not alike:
        raise ModelError(f"layer {layer.index} shares keys and values, but no layer of its kind has any")
    return alike[-1]


def _latent_attention(layer: LayerTensors, sizes: LatentSizes, rope: Rope) -> Attention:
    design = layer.design
    hidden, heads, rotated = design.hidden_size, design.heads, design.head_size
    query_role, query_columns = ("attn_q_b", sizes.query) if sizes.query else ("attn_q", hidden)
    content_query, query = layer.split(
        query_role, query_columns, heads, content=sizes.unrotated, rotated=rotated
    )
    value, key = layer.split("attn_kv_a_mqa", hidden, latent=sizes.latent, rotated=rotated)
    if layer.has("attn_k_b", usually=True):
        key_up = layer.weight("attn_k_b", heads, sizes.latent, sizes.unrotated)
        value_up = layer.weight("attn_v_b", heads, sizes.value, sizes.latent)
    else:
        both = layer.view("attn_kv_b", heads * (sizes.unrotated + sizes.value), sizes.latent).stacked(heads)
        key_up = layer.piece("attn_kv_b", "key", both.rows(0, sizes.unrotated).transposed())
        value_up = layer.piece("attn_kv_b", "value", both.rows(sizes.unrotated, sizes.value))
    query_down = layer.linear("attn_q_a", sizes.query, hidden) if sizes.query else None
    query_down_norm = layer.weight("attn_q_a_norm", sizes.query) if sizes.query else None
    return Attention(
        norm=layer.weight("attn_norm", hidden),
        query=query,
        key=key,
        value=value,
        output=layer.linear("attn_output", hidden, heads * sizes.value),
        heads=heads,
        kv_heads=1,
        head_size=rotated,
        scale=design.attention_scale or (sizes.unrotated + rotated) ** -0.5,
        rope=rope,
        value_norm=layer.weight("attn_kv_a_norm", sizes.latent),
        latent=Latent(content_query, key_up, value_up, query_down, query_down_norm),
    )


def _delta_rule(layer: LayerTensors, delta: DeltaLayers) -> DeltaRule:
    _check_groups(delta.heads, delta.key_heads)
    hidden, values = layer.design.hidden_size, delta.heads * delta.value_size
    channels = 2 * delta.key_heads * delta.key_size + values
    if layer.has("attn_qkv_gate"):
        inputs, gate = layer.split("attn_qkv_gate", hidden, inputs=channels, gate=values)
    else:
        inputs, gate = layer.linear("attn_qkv", channels, hidden), layer.linear("attn_gate", values, hidden)
    convolution = layer.view("ssm_conv1d", channels, delta.taps).transposed().flat()
    return DeltaRule(
        norm=layer.weight("attn_norm", hidden),
        inputs=inputs,
        decay=layer.linear("ssm_alpha", delta.heads, hidden),
        strength=layer.linear("ssm_beta", delta.heads, hidden),
        gate=gate,
        output=layer.linear("ssm_out", hidden, values),
        convolution=layer.source.keep(layer.name("ssm_conv1d"), convolution),
        decay_bias=layer.bias("ssm_dt", delta.heads),
        decay_scale=layer.weight("ssm_a", delta.heads),
        head_norm=layer.weight("ssm_norm", delta.value_size),
        heads=delta.heads,
        key_heads=delta.key_heads,
        key_size=delta.key_size,
        value_size=delta.value_size,
        tiled=delta.tiled,
    )


def _check_groups(heads: int, key_heads: int) -> None:
    if heads % key_heads:
        raise ModelError(f"the model has {heads} heads, which {key_heads} KV heads do not divide")
