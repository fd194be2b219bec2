"""The engines that bench.gpu runs beside offload. Each gives its speeds, or the reason that it cannot run."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from placement.gpu_scratch import DRIVER_BYTES
from placement.plan import CPU, Limits
from placement.spec import ModelSpec

PEER_PROMPT_TOKENS = 512  # their own batch size; a CPU would need minutes for offload's longer prompt
ROUNDS_SECONDS = 10


class Speeds(NamedTuple):
    decode_tps: float
    prefill_tps: float
    prompt_tokens: int


def median_seconds(work: Callable[[], object], most_rounds: int = 3) -> float:
    """The first round only warms up, unless it takes all the time there is."""
    rounds: list[float] = []
    while len(rounds) <= most_rounds and sum(rounds) < ROUNDS_SECONDS:
        start = time.perf_counter()
        work()
        rounds.append(time.perf_counter() - start)
    return median(rounds[1:] or rounds)


def llama_cpp(path: Path, gpu_layers: int, limits: Limits) -> Speeds | str:
    """With as many layers on the GPU as fit the cap in offload's whole-layer split, and flash attention."""
    if not find_spec("llama_cpp"):
        return "not installed"
    from llama_cpp import llama_supports_gpu_offload, llama_synchronize

    from bench.peer import Peer

    if gpu_layers and not llama_supports_gpu_offload():
        return "not a CUDA build"
    with closing(Peer(path, limits.context, limits.threads, True, n_gpu_layers=gpu_layers)) as peer:
        tokens = (index * 7919 % peer.llama.n_vocab() for index in count())

        def feed(length: int) -> None:
            peer.feed(list(islice(tokens, length)), 0, length)
            llama_synchronize(peer.llama.ctx)  # a GPU's work is only queued

        prefill_seconds = median_seconds(lambda: feed(limits.chunk))
        decode_seconds = median_seconds(lambda: feed(1), most_rounds=32)
    return Speeds(1 / decode_seconds, limits.chunk / prefill_seconds, limits.chunk)


def accelerate(spec: ModelSpec, budgets: Mapping[str, int], prompt_tokens: int) -> Speeds | str:
    """The steps of from_pretrained(device_map="auto"), on a model of the same shape made in memory."""
    if spec.layers[0].attention.query.weight.weight_type.quantized:
        return "runs 16-bit weights only"
    if not (find_spec("accelerate") and find_spec("transformers")):
        return "not installed"
    import torch
    from accelerate import dispatch_model, infer_auto_device_map, init_empty_weights
    from transformers import AutoModelForCausalLM

    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(_config(spec), dtype=torch.bfloat16)
    room = {int(name[5:]): size - DRIVER_BYTES for name, size in budgets.items() if name != CPU}
    room[CPU] = 1 << 50
    device_map = infer_auto_device_map(model, room, no_split_module_classes=list(model._no_split_modules))
    noise = torch.randn(1 << 20, dtype=torch.bfloat16) * 0.02
    weights = {
        name: noise.repeat(-(-weight.numel() // len(noise)))[: weight.numel()].view(weight.shape)
        for name, weight in model.state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    del weights
    model, cache = dispatch_model(model.eval(), device_map), None

    @torch.inference_mode()
    def feed(length: int, restart: bool) -> None:
        nonlocal cache
        tokens = torch.randint(spec.vocabulary, (1, length), device=0 if len(room) > 1 else CPU)
        result = model(tokens, past_key_values=None if restart else cache, use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        result.logits.cpu()

    prefill_seconds = median_seconds(lambda: feed(prompt_tokens, restart=True))
    feed(1, restart=True)
    decode_seconds = median_seconds(lambda: feed(1, restart=False), most_rounds=32)
    return Speeds(1 / decode_seconds, prompt_tokens / prefill_seconds, prompt_tokens)


def _config(spec: ModelSpec) -> object:
    from transformers import AutoConfig

    attention, feed_forward = spec.layers[0].attention, spec.layers[0].feed_forward
    family, stack, experts = "qwen3" if attention.query_norm else "llama", feed_forward.gate.weight, {}
    if feed_forward.router:
        family, experts = "qwen3_moe", {"num_experts": stack.experts, "moe_intermediate_size": stack.rows}
        experts["num_experts_per_tok"] = feed_forward.router.used
    return AutoConfig.for_model(
        family,
        vocab_size=spec.vocabulary,
        hidden_size=spec.hidden_size,
        intermediate_size=stack.rows,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_size,
        **experts,
    )
