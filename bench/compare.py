"""offload's Python API against llama-cpp-python on the same file, in alternating rounds.

python -m bench.compare MODEL.gguf [MORE.gguf ...] [--work prefill:512 pass:8 decode decode@4096]

prefill:N reads a prompt of N tokens, pass:N runs N tokens in a step, and @D starts after D cached tokens.
The peer starts with flash attention both on and off, and the faster setting goes on. offload's times
include sampling and text; the peer's do not. "Of the limit" compares decode's bytes with a plain read of RAM,
and the arithmetic of a floating-point prefill with a product that stays in cache, in the same rounds.
"""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import offload
from bench.peer import Peer
from bench.rounds import Rounds, alternate, rate
from bench.text import PROSE
from placement.products import products_of
from placement.spec import HEAD, Attention, ModelSpec
from probes.cpu_speed import ReadMeter, measure_core_gflops

_PASSES = 8
_PASS_DEPTH = 32  # one page, so that offload finds exactly this much cached


class Work(NamedTuple):
    name: str
    kind: str
    tokens: int
    depth: int

    @classmethod
    def parse(cls, name: str) -> "Work":
        if not (found := re.fullmatch(r"(prefill|pass|decode)(?::(\d+))?(?:@(\d+))?", name)):
            raise argparse.ArgumentTypeError(f"{name} is not like prefill:512, pass:8 or decode@4096")
        tokens = int(found[2] or {"prefill": 512, "pass": 8, "decode": 24}[found[1]])
        return cls(name, found[1], tokens, int(found[3] or (0 if found[1] == "prefill" else _PASS_DEPTH)))


def ours(model: offload.Model, work: Work, ids: list[int], fresh: Callable[[], list[int]]) -> float:
    def first_token(prompt: list[int]) -> None:
        list(model.generate(prompt, max_tokens=1, temperature=0, ignore_eos=True))

    if work.kind == "decode":
        answer = model.generate(
            ids[: work.depth + 1], max_tokens=work.tokens + 1, temperature=0, ignore_eos=True
        )
        list(answer)
        return answer.usage.decode_tps
    if work.depth:
        first_token(ids[: work.depth + 1])
    else:
        model.reset()
    prompts = [ids[: work.depth] + fresh() for _ in range(_PASSES if work.kind == "pass" else 1)]
    return rate(work.tokens * len(prompts), lambda: [first_token(prompt) for prompt in prompts])


def theirs(peer: Peer, work: Work, ids: list[int]) -> float:
    if peer.llama.n_tokens < work.depth:
        peer.feed(ids[: work.depth], 0, work.depth)
    count = work.tokens * (_PASSES if work.kind == "pass" else 1)
    return peer.feed(ids[work.depth :][:count], work.depth, 1 if work.kind == "decode" else work.tokens)


def per_token(spec: ModelSpec, work: Work) -> tuple[float, float]:
    """The file's bytes and the cache's that decoding reads, and the operations of a prompt's token."""
    size_bytes = operations = 0.0
    for part, block in spec.parts.items():
        skipped = part == HEAD or (part.layer == len(spec.layers) - 1 and part.kind != "attention")
        for product in products_of(block):
            weights = product.matrices * product.weight.rows * product.weight.columns
            size_bytes += product.weight.weight_type.file_row_bytes(weights)
            operations += 0 if skipped else 2 * weights
        if isinstance(block, Attention):
            seen = min(work.depth + work.tokens / 2, block.window or math.inf)
            size_bytes += 2 * seen * block.kv_heads * (block.head_size + block.value_size)
            operations += 2 * seen * block.heads * (block.head_size + block.value_size)
    return size_bytes, operations


def compare(path: Path, works: list[Work], rounds: int, threads: int | None, meter: ReadMeter) -> None:
    context = max(work.depth + work.tokens * (_PASSES if work.kind == "pass" else 1) for work in works) + 64
    with ExitStack() as stack:
        model = stack.enter_context(
            offload.load(path, context=context, threads=threads, gpu_layers=0, draft="off")
        )
        spec, threads, ids = model.plan.spec, model.plan.limits.threads, model.tokenize(PROSE)
        peers = [stack.enter_context(closing(Peer(path, context, threads, flash))) for flash in (False, True)]
        for peer in peers:
            peer.feed(ids[:16], 0, 16)  # reads the file's pages in
        list(model.generate(ids[:16], max_tokens=1))
        for work in works:
            starts = iter(range(work.depth, len(ids), work.tokens if work.depth else 1))
            fresh = partial(lambda starts, count: ids[next(starts) :][:count], starts, work.tokens)
            contestants = {"ours": partial(ours, model, work, ids, fresh)}
            contestants |= {
                f"peer{flash}": partial(theirs, peer, work, ids) for flash, peer in enumerate(peers)
            }
            size_bytes, operations = per_token(spec, work)
            if work.kind == "decode":
                contestants["limit"] = partial(lambda size: meter.read_gbps(threads) * 1e9 / size, size_bytes)
            elif work.kind == "prefill" and not spec.layers[0].feed_forward.up.weight.weight_type.quantized:
                contestants["limit"] = partial(
                    lambda size: threads * measure_core_gflops() * 1e9 / size, operations
                )
            scale = 1 if work.kind == "prefill" else 3
            trial = alternate(contestants, scale)
            slower, best = sorted(("peer0", "peer1"), key=trial.rate)
            del contestants[slower]
            rest = alternate(contestants, (rounds - 1) * scale)
            result = Rounds({name: trial.rates[name] + rates for name, rates in rest.rates.items()})
            ratios = result.ratios("ours", best)
            limit = f"{result.ratio('ours', 'limit'):.0%}" if "limit" in contestants else ""
            print(
                f"| {path.stem} | {work.name} | {result.rate('ours'):.1f} | {result.rate(best):.1f} | "
                f"{result.ratio('ours', best):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) | {limit} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    default = [Work.parse(name) for name in ("prefill:512", "pass:8", "decode")]
    parser.add_argument("--work", nargs="+", type=Work.parse, default=default)
    parser.add_argument("--rounds", type=int, default=3, help="of prefill; the rest get three times as many")
    parser.add_argument("--threads", type=int)
    arguments, meter = parser.parse_args(), ReadMeter()
    print(
        "| Model | Work | offload, tok/s | llama.cpp, tok/s | Ratio (range) | Of the limit |\n"
        + "|---" * 6
        + "|"
    )
    for path in arguments.models:
        compare(path, arguments.work, arguments.rounds, arguments.threads, meter)


if __name__ == "__main__":
    main()
