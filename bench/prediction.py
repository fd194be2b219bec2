"""Predicted speed beside measured, at two depths, with the kernels' rates measured again in every round.

    python -m bench.prediction dense.gguf moe.gguf

The rates come from made-up layers, never from these files, and no remembered correction is used or saved.
"""

import argparse

import offload
from offload.benchmark import compare, needed_context
from offload.console import say
from placement.workload import Workload

TOLERANCE = 0.15


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 4096])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=32)
    arguments = parser.parse_args()
    workloads = [Workload(arguments.prompt_tokens, arguments.new_tokens, depth) for depth in arguments.depths]
    errors = []
    print("| Model | Depth | Decode tok/s: predicted, measured | Error | Prefill tok/s | Error |")
    print("|---|---|---|---|---|---|")
    for name in arguments.models:
        with offload.load(name, context=max(map(needed_context, workloads))) as model:
            for workload in workloads:
                result = compare(model, workload, arguments.rounds, lambda _stage: None)
                predicted, measured = result.predicted, result.measured
                prefill_error, decode_error = (1 / ratio - 1 for ratio in result.correction)
                errors += prefill_error, decode_error
                print(
                    f"| {model.plan.spec.name} | {workload.depth} "
                    f"| {predicted.decode_tps:.1f}, {measured.decode_tps:.1f} | {decode_error:+.0%} "
                    f"| {predicted.prefill_tps:.0f}, {measured.prefill_tps:.0f} | {prefill_error:+.0%} |",
                    flush=True,
                )
    worst = max(map(abs, errors))
    say(f"The largest error is {worst:.0%}; the target is {TOLERANCE:.0%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    raise SystemExit(main())
