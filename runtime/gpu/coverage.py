"""Refuses a plan that needs what the GPU's kernels, streaming or expert cache lack."""

from collections.abc import Iterator

from placement.plan import Plan
from placement.spec import Attention, Layer
from probes.errors import ModelError


def require_coverage(plan: Plan) -> None:
    missing = dict.fromkeys(name for layer in plan.spec.layers for name in _missing_from(layer))
    if plan.spec.head.logit_cap:
        missing["capped logits"] = None
    if plan.limits.kv_type != "f16":
        missing[f"a {plan.limits.kv_type} KV cache"] = None
    if missing:
        raise ModelError(f"offload runs {', '.join(missing)} only on the CPU; use --gpu-layers 0")


def _missing_from(layer: Layer) -> Iterator[str]:
    mixer, block, router = layer.attention, layer.feed_forward, layer.feed_forward.router
    used: dict[str, object] = {
        f"the {block.activation} activation": block.activation != "silu",
        "norms after a layer's parts": block.post_norm,
        "shared experts": block.shared,
        "per-layer embeddings and scales": block.layer_embedding or block.stream_scale,
        "expert biases": router and (block.gate.bias or block.up.bias or block.down.bias),
        "sigmoid or scaled routing": router and (router.sigmoid or router.expert_scales or router.norm),
    }
    if isinstance(mixer, Attention):
        used |= {
            "sliding windows": mixer.window,
            "attention sinks": mixer.sinks,
            "gated or normed attention": mixer.gate or mixer.value_norm or mixer.post_norm,
            "latent attention": mixer.latent,
            "shared keys and values": not (mixer.key and mixer.value),
        }
    else:
        yield "the gated delta rule"
    yield from (name for name, present in used.items() if present)
