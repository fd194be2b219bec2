"""Speculation and the prefix cache, against plain decode and llama-cpp-python, in alternating rounds.

python -m bench.speculation MODEL.gguf --draft SMALL.gguf [--temperature 0.7] [--only editing] [--no-peer]
python -m bench.speculation MODEL.gguf --turn 4000

The answers to a prompt are made side by side, a few tokens of each in turn.
Decode is timed from the first token to the last, sampling included, on both sides. The peer gets the same
prompt tokens and sampling settings, and runs with and without flash attention; the faster setting counts.
Every answer of offload is compared with its plain one.
"""

import argparse
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from statistics import geometric_mean, median

from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import offload
from bench.peer import Peer
from bench.prompts import PROMPTS
from bench.rounds import alternate
from bench.text import PROSE

CONTEXT = 1024
ROUND_TOKENS = 12
SAMPLING = {"seed": 1, "top_k": 0, "top_p": 1, "min_p": 0}
RATIOS = {
    "Lookup / plain": ("lookup", "plain"),
    "Draft / plain": ("draft", "plain"),
    "Draft / llama.cpp": ("draft", "peer"),
    "Draft / its lookup": ("draft", "peer lookup"),
}


class Stream:
    """An answer that is made a few tokens at a time."""

    def __init__(self, tokens: Iterator[int]):
        self._source, self.tokens, self._seconds = tokens, [next(tokens)], 0.0

    def advance(self) -> float:
        """Returns the rate so far."""
        start = time.perf_counter()
        self.tokens += islice(self._source, ROUND_TOKENS)
        self._seconds += time.perf_counter() - start
        return (len(self.tokens) - 1) / self._seconds


def race(sources: dict[str, Iterator[int]], tokens: int) -> tuple[dict[str, float], dict[str, list[int]]]:
    streams = {name: Stream(source) for name, source in sources.items()}
    result = alternate({name: stream.advance for name, stream in streams.items()}, -(-tokens // ROUND_TOKENS))
    return {name: it[-1] for name, it in result.rates.items()}, {
        name: it.tokens for name, it in streams.items()
    }


def theirs(
    peer: Peer, prompt: list[int], stops: frozenset[int], tokens: int, temperature: float
) -> Iterator[int]:
    peer.llama.set_seed(SAMPLING["seed"])
    made = peer.llama.generate(prompt, top_k=0, top_p=1, min_p=0, temp=temperature)
    return islice(takewhile(lambda token: token not in stops, made), tokens)


def open_peers(path: Path, threads: int, prompt: list[int], stack: ExitStack) -> dict[str, Peer]:
    make = partial(Peer, path, CONTEXT, threads)
    peers = {name: stack.enter_context(closing(make(name == "flash"))) for name in ("plain", "flash")}
    rates, _ = race({name: theirs(peer, prompt, frozenset(), 17, 0) for name, peer in peers.items()}, 16)
    faster = max(rates, key=rates.get)
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=2)  # what its README suggests for a CPU
    with_lookup = make(faster == "flash", draft_model=lookup, logits_all=True)
    return {"peer": peers[faster], "peer lookup": stack.enter_context(closing(with_lookup))}


def decode(given: argparse.Namespace, stack: ExitStack) -> None:
    load = partial(offload.load, given.model, context=CONTEXT, gpu_layers=0)
    drafts = {"plain": "off", "lookup": "lookup", "draft": given.draft}
    models = {name: stack.enter_context(load(draft=draft)) for name, draft in drafts.items()}
    model, stops = models["plain"], models["plain"].tokenizer.stop_tokens
    prompts = {name: model.chat_tokens([{"role": "user", "content": text}]) for name, text in PROMPTS.items()}
    threads, trial = model.plan.limits.threads, next(iter(prompts.values()))
    peers = {} if given.no_peer else open_peers(given.model, threads, trial, stack)
    ratios = {title: [] for title, pair in RATIOS.items() if peers or pair[1] == "plain"}
    print_row("Prompt", "Plain, tok/s", "Guesses right", *ratios)
    print_row(*["---"] * (3 + len(ratios)))
    for name in filter(lambda name: name.startswith(tuple(given.only)), prompts):
        settings = SAMPLING | {"max_tokens": given.tokens, "temperature": given.temperature}
        answers = {key: each.generate(prompts[name], **settings) for key, each in models.items()}
        sources = {key: (piece.token for piece in answer) for key, answer in answers.items()}
        for key, peer in peers.items():
            sources[key] = theirs(peer, prompts[name], stops, given.tokens, given.temperature)
        rates, tokens = race(sources, given.tokens)
        assert tokens["plain"] == tokens["lookup"] == tokens["draft"], "speculation changed the answer"
        for title, values in ratios.items():
            values.append(rates[RATIOS[title][0]] / rates[RATIOS[title][1]])
        right = f"{answers['draft'].usage.accepted_tokens} of {answers['draft'].usage.drafted_tokens}"
        print_row(name, f"{rates['plain']:.1f}", right, *(f"{values[-1]:.2f}" for values in ratios.values()))
    print_row("Geometric mean", "", "", *(f"{geometric_mean(values):.2f}" for values in ratios.values()))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def next_turn(given: argparse.Namespace, stack: ExitStack) -> None:
    model = stack.enter_context(
        offload.load(given.model, context=given.turn + 512, gpu_layers=0, draft=given.draft)
    )
    characters = bisect(range(len(PROSE)), given.turn, key=lambda end: len(model.tokenize(PROSE[:end])))
    messages, first_tokens = [], []
    for text in (
        f"{PROSE[:characters]}\n\nWhat is this text about?",
        "Say more.",
        "Give an example.",
        "Why?",
    ):
        answer = model.chat([*messages, {"role": "user", "content": text}], temperature=0)
        with closing(answer):
            reply = "".join(piece.text for piece in islice(answer, 32))
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        usage = answer.usage
        first_tokens.append(usage.first_token_seconds)
        print(f"{usage.prompt_tokens} tokens, {usage.cached_tokens} cached: {first_tokens[-1]:.2f} s")
    print(
        f"The next turn starts {first_tokens[0] / median(first_tokens[1:]):.0f} times sooner than from cold."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--tokens", type=int, default=128, help="of each answer, at most")
    parser.add_argument("--only", nargs="+", default=[""], help="beginnings of the prompts' names")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--turn", type=int, help="time the turns after a first one of this many tokens")
    given = parser.parse_args()
    with ExitStack() as stack:
        (next_turn if given.turn else decode)(given, stack)


if __name__ == "__main__":
    main()
