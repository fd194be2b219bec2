"""What the live view costs: decode with it and without, in alternating rounds. Run it in a terminal.

python -m bench.dashboard MODEL [ROUNDS]
"""

import sys
from functools import partial
from statistics import quantiles

import offload
from bench.rounds import alternate
from offload.commands.dashboard import answer_with_panel, bare_answer
from offload.pace import Pace

PROMPT = "Once upon a time"
ROUND_SECONDS = 1.0


def decode_tps(pace: Pace, showing, tokens: int) -> float:
    answer = pace.model.generate(PROMPT, max_tokens=tokens, ignore_eos=True, seed=0)
    with showing(pace, answer.usage, True) as write:
        for piece in pace.follow(answer):
            write(piece.text)
    return answer.usage.decode_tps


def main(path: str, rounds: str = "20") -> None:
    with offload.load(path, draft="off") as model:
        pace = Pace(model)
        tokens = round(ROUND_SECONDS * decode_tps(pace, bare_answer, 32))
        views = {"with": answer_with_panel, "without": bare_answer}
        timed = alternate(
            {name: partial(decode_tps, pace, views[name], tokens) for name in views}, int(rounds)
        )
    low, middle, high = quantiles(timed.ratios("with", "without"))
    print(f"With the view over without: {middle:.3f} (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
