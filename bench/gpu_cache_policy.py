"""The expert cache's policy beside others, on the routing of a real model reading real text.

    python -m bench.gpu_cache_policy

transformers records which experts Granite 3.1 1B-A400M (8 of 32) picks for Python's manual, a module of
its library and its licence, one after another. Each policy then replays that, one token at a time.
An upload takes as much RAM bandwidth as a miss does, and arrives for the next token.
"""

import argparse
import inspect
import sysconfig
from collections import OrderedDict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from runtime.gpu.expert_policy import ExpertPolicy

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARES = (0.25, 0.375, 0.5, 0.75)


def record_routing(model_name: str, tokens_per_text: int) -> np.ndarray:
    """[layer, token, used expert]"""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    licence = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8")
    scores: dict[str, list[torch.Tensor]] = {}
    for name, module in model.named_modules():
        if name.endswith((".router", "mlp.gate")):
            weight, seen = next(module.parameters()), scores.setdefault(name, [])
            module.register_forward_pre_hook(
                lambda _, x, w=weight, to=seen: to.append(x[0].flatten(0, -2) @ w.T)
            )
    with torch.inference_mode():
        for text in (topics["execmodel"], inspect.getsource(argparse.HelpFormatter), licence):
            model.model(tokenizer(text, return_tensors="pt").input_ids[:, :tokens_per_text])
    used = model.config.num_experts_per_tok
    return np.array([torch.cat(layer).topk(used).indices.numpy() for layer in scores.values()])


def ours(routing: np.ndarray, experts: int, slots: int) -> tuple[int, int]:
    """Hits and uploads for one layer's [token, used expert]."""
    policy, hits, uploads = ExpertPolicy(experts, slots), 0, 0
    for ids in routing:
        hits += np.count_nonzero(policy.slot_of[ids] >= 0)
        if change := policy.evict(policy.observe(ids[None])):
            policy.admit(*change)
            uploads += 1
    return hits, uploads


def least_recently_used(routing: np.ndarray, experts: int, slots: int) -> tuple[int, int]:
    held, hits = OrderedDict.fromkeys(range(slots)), 0
    for ids in routing.tolist():
        hits += sum(expert in held for expert in ids)
        for expert in ids:
            held[expert] = None
            held.move_to_end(expert)
        while len(held) > slots:
            held.popitem(last=False)
    return hits, routing.size - hits


def best_fixed_set(routing: np.ndarray, experts: int, slots: int) -> tuple[int, int]:
    """Chosen with hindsight."""
    return np.sort(np.bincount(routing.ravel(), minlength=experts))[-slots:].sum(), 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=512, help="of each of the three texts")
    arguments = parser.parse_args()
    routing = record_routing(arguments.model, arguments.tokens)
    experts = int(routing.max()) + 1
    print(f"{routing.shape[1]} tokens, {len(routing)} layers. Hits, then uploads, for each choice.\n")
    print(
        "| Experts cached | offload | Least recently used | Best fixed set, in hindsight |\n|---|---|---|---|"
    )
    for share in SHARES:
        cells = []
        for policy in (ours, least_recently_used, best_fixed_set):
            totals = np.sum([policy(layer, experts, round(share * experts)) for layer in routing], axis=0)
            cells.append("{:.1%}, {:.1%}".format(*totals / routing.size))
        print(f"| {share:.1%} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
