"""What a launch costs, and how decode holds up when another process takes a core.

python -m bench.footprint MODEL.gguf [--first-time]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

import offload
from bench.rounds import alternate

_FULL_CONTEXT = """
import json, resource, sys, offload
from bench.text import PROSE
with offload.load(sys.argv[1], context=int(sys.argv[2])) as model:
    list(model.generate(model.tokenize(PROSE)[: model.plan.context - 16], ignore_eos=True))
    print(json.dumps([1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, model.plan.cpu.total_bytes]))
"""


def launch_seconds(path: Path, **environment: str) -> float:
    """From starting the command to the first byte of its answer."""
    command, start = (
        [sys.executable, "-m", "offload", "run", str(path), "Hello", "--max-tokens", "2"],
        time.perf_counter(),
    )
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
    ) as process:
        first, seconds = process.stdout.read(1), time.perf_counter() - start
        process.stdout.read()
    if not first or process.returncode:
        sys.exit("offload run failed")
    return seconds


def peak_and_planned_bytes(path: Path, context: int) -> list[int]:
    """Of a process that loads the model and fills its context. For Linux, whose peak is in KiB."""
    command = [sys.executable, "-c", _FULL_CONTEXT, str(path), str(context)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def share_beside_a_busy_process(path: Path) -> float:
    busy = psutil.Popen([sys.executable, "-c", "while True: pass"])
    try:
        busy.suspend()
        with offload.load(path, context=256, draft="off") as model:

            def decode_tps() -> float:
                answer = model.generate("Once upon a time", max_tokens=24, temperature=0, ignore_eos=True)
                list(answer)
                return answer.usage.decode_tps

            def disturbed_tps() -> float:
                busy.resume()
                tps = decode_tps()
                busy.suspend()
                return tps

            return alternate({"alone": decode_tps, "disturbed": disturbed_tps}, 7).ratio("disturbed", "alone")
    finally:
        busy.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument(
        "--first-time", action="store_true", help="also launch with nothing compiled or probed"
    )
    arguments = parser.parse_args()
    if arguments.first_time:
        with tempfile.TemporaryDirectory() as empty:
            print(
                f"First launch to first token: {launch_seconds(arguments.model, OFFLOAD_CACHE=empty):.1f} s"
            )
    print(f"Launch to first token: {median(launch_seconds(arguments.model) for _ in range(3)):.1f} s")
    peak_bytes, planned_bytes = peak_and_planned_bytes(arguments.model, arguments.context)
    print(f"Peak RAM: {peak_bytes >> 20} MiB, {peak_bytes / planned_bytes:.3f} of the plan")
    print(f"Decode beside a busy process: {share_beside_a_busy_process(arguments.model):.0%} of undisturbed")


if __name__ == "__main__":
    main()
