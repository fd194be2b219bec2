"""What each KV type costs in accuracy on real text, and how fast it decodes at depth, against f16.

python -m bench.kv_types MODEL.gguf [--tokens N] [--depth N]
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

import offload
from bench.accuracy import divergence
from bench.compare import Work, ours
from bench.rounds import alternate
from bench.text import PROSE
from placement.kv_types import KV_TYPES


def perplexity(logits: np.ndarray, ids: list[int]) -> float:
    return float(
        torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), torch.tensor(ids[1:])).exp()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--depth", type=int, default=4096)
    arguments = parser.parse_args()
    context, work = max(arguments.tokens, arguments.depth + 64), Work.parse(f"decode@{arguments.depth}")
    with ExitStack() as stack:
        load = partial(offload.load, arguments.model, context=context, draft="off")
        models = {name: stack.enter_context(load(kv_type=name)) for name in KV_TYPES}
        ids, rows = models["f16"].tokenize(PROSE), {}
        for name, model in models.items():  # f16 comes first
            logits = model.logits(ids[: arguments.tokens])
            if name == "f16":
                reference = logits
            rows[name] = divergence(reference, logits), perplexity(logits, ids[: arguments.tokens])
        speeds = alternate({name: partial(ours, model, work, ids, list) for name, model in models.items()}, 7)
    print("| KV type | KL from f16 | Perplexity | Decode against f16 |\n|---|---|---|---|")
    for name, (kl, value) in rows.items():
        change = value / rows["f16"][1] - 1
        print(f"| {name} | {kl:.2g} | {value:.4f} ({change:+.2%}) | {speeds.ratio(name, 'f16'):.2f} |")


if __name__ == "__main__":
    main()
