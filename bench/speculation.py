"""Speculation and the prefix cache, against plain decode and llama-cpp-python, in alternating rounds.

python -m bench.speculation MODEL.gguf --draft SMALL.gguf [--temperature 0.7] [--only editing] [--no-peer]
python -m bench.speculation MODEL.gguf --turn 4000

Decode is timed from the first token to the last, sampling included, on both sides. The peer gets the same
prompt tokens and sampling settings, and runs with and without flash attention; the faster setting counts.
Every answer of offload is compared with its plain one.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import geometric_mean, median

from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import offload
from bench.peer import Peer
from bench.prompts import PROMPTS
from bench.rounds import alternate
from bench.text import PROSE

CONTEXT = 1024
RATIOS = {
    "Lookup / plain": ("lookup", "plain"),
    "Draft / plain": ("draft", "plain"),
    "Draft / llama.cpp": ("draft", "peer"),
    "Draft / its lookup": ("draft", "peer lookup"),
}


def ours(model: offload.Model, prompt: list[int], answers: list, **options: object) -> float:
    answer = model.generate(prompt, seed=1, top_k=0, top_p=1, min_p=0, **options)
    answers.append(([piece.token for piece in answer], answer.usage))
    assert answers[-1][0] == answers[0][0], "speculation changed the answer"
    return answer.usage.decode_tps


def theirs(
    peer: Peer, prompt: list[int], stops: frozenset[int], max_tokens: int, temperature: float
) -> float:
    peer.llama.set_seed(1)
    times = []
    for token in islice(peer.llama.generate(prompt, top_k=0, top_p=1, min_p=0, temp=temperature), max_tokens):
        times.append(time.perf_counter())
        if token in stops:
            break
    return (len(times) - 1) / (times[-1] - times[0])


def faster_peer(stack: ExitStack, make: Callable[[bool], Peer], prompt: list[int]) -> Peer:
    peers = {str(flash): stack.enter_context(closing(make(flash))) for flash in (False, True)}
    trials = {name: partial(theirs, peer, prompt, frozenset(), 8, 0) for name, peer in peers.items()}
    return peers[max(peers, key=alternate(trials, 3).rate)]


def decode(given: argparse.Namespace, stack: ExitStack) -> None:
    load = partial(offload.load, given.model, context=CONTEXT, gpu_layers=0)
    models = {
        name: stack.enter_context(load(draft=it))
        for name, it in (("lookup", "lookup"), ("draft", given.draft))
    }
    model, peers = models["draft"], {}
    prompts = {name: model.chat_tokens([{"role": "user", "content": text}]) for name, text in PROMPTS.items()}
    if not given.no_peer:
        make = partial(Peer, given.model, CONTEXT, model.plan.limits.threads)
        peers["peer"] = faster_peer(stack, make, next(iter(prompts.values())))
        flash = peers["peer"].llama.context_params.flash_attn_type == 1
        lookup = LlamaPromptLookupDecoding(num_pred_tokens=2)  # its README's setting for a CPU
        peers["peer lookup"] = stack.enter_context(closing(make(flash, draft_model=lookup, logits_all=True)))
    ratios = {title: [] for title, pair in RATIOS.items() if peers or pair[1] == "plain"}
    print(
        "| Prompt | Plain, tok/s | Guesses right | "
        + " | ".join(ratios)
        + " |\n"
        + "|---" * (3 + len(ratios))
        + "|"
    )
    settings = {"max_tokens": given.tokens, "temperature": given.temperature}
    for name, prompt in prompts.items():
        if not name.startswith(tuple(given.only)):
            continue
        answers, stops = [], model.tokenizer.stop_tokens
        contestants = {
            "lookup": partial(ours, models["lookup"], prompt, answers, **settings),
            "plain": partial(ours, model, prompt, answers, speculate=False, **settings),
            "draft": partial(ours, model, prompt, answers, **settings),
        } | {key: partial(theirs, peer, prompt, stops, **settings) for key, peer in peers.items()}
        result, usage = alternate(contestants, given.rounds), answers[2][1]
        for title, values in ratios.items():
            values.append(result.ratio(*RATIOS[title]))
        cells = [f"{result.rate('plain'):.1f}", f"{usage.accepted_tokens} of {usage.drafted_tokens}"]
        print(
            f"| {name} | " + " | ".join(cells + [f"{it[-1]:.2f}" for it in ratios.values()]) + " |",
            flush=True,
        )
    print(
        "| Geometric mean | | | " + " | ".join(f"{geometric_mean(it):.2f}" for it in ratios.values()) + " |"
    )


def next_turn(given: argparse.Namespace, stack: ExitStack) -> None:
    model = stack.enter_context(
        offload.load(given.model, context=given.turn + 512, gpu_layers=0, draft=given.draft)
    )
    characters = len(PROSE) * given.turn // len(model.tokenize(PROSE))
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
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="beginnings of the prompts' names")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--turn", type=int, help="time the turns after a first one of this many tokens")
    given = parser.parse_args()
    with ExitStack() as stack:
        (next_turn if given.turn else decode)(given, stack)


if __name__ == "__main__":
    main()
