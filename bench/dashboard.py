"""What the live view costs: decode with it and without, in alternating rounds. Run it in a terminal.

python -m bench.dashboard MODEL [ROUNDS]
"""

import sys
from statistics import median, quantiles

import offload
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
        pace, ratios = Pace(model), []
        tokens = round(ROUND_SECONDS * decode_tps(pace, bare_answer, 32))
        for index in range(int(rounds)):
            order = (bare_answer, answer_with_panel)[:: 1 if index % 2 else -1]
            speeds = {showing: decode_tps(pace, showing, tokens) for showing in order}
            ratios.append(speeds[answer_with_panel] / speeds[bare_answer])
    low, _, high = quantiles(ratios)
    print(
        f"{tokens} tokens a round; with the view over without: {median(ratios):.3f} ({low:.3f} to {high:.3f})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
