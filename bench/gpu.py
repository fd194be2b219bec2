"""Everything that only a machine with a GPU can show. Needs no network.

    python -m bench.gpu                    every part in turn
    python -m bench.gpu --list             the parts; each is stopped after 8 minutes
    python -m bench.gpu tests '*/8GiB'     some parts, by name or pattern
    python -m bench.gpu --virtual          a toy run on the virtual GPU, whose speeds mean nothing

Models have real shapes and generated weights. Generated experts are not chosen as real ones are, so the
hit rate is printed with each speed; bench.gpu_cache_policy measures it on a real model.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from itertools import product
from pathlib import Path

PART_SECONDS = 470
SHAPES = ("llama-3.1-8b", "qwen3-32b", "qwen3-30b-a3b")
QUANTS = ("Q4_K_M", "BF16")
CAPS = ("8GiB", "12GiB", "24GiB", "uncapped")
TOY_MODELS = ("dense/Q8_0/half", "experts/F32/half")


def part_names(virtual: bool) -> list[str]:
    models = TOY_MODELS if virtual else ("/".join(name) for name in product(SHAPES, QUANTS, CAPS))
    return ["tests", "probe", "cpu", *models]


def run_part(name: str, folder: Path, virtual: bool) -> int:
    if name == "tests":
        collect = ["--collect-only", "-q", "tests/runtime/gpu/test_card.py"] if virtual else []
        import pytest  # in this process, so that the time limit stops it

        return int(pytest.main(["-q", "-m", "gpu", *collect]))
    if name == "probe":
        return subprocess.call([sys.executable, "-m", "offload", "probe"])
    from bench import gpu_engines, gpu_machines

    machine = gpu_machines.toy_machine() if virtual else gpu_machines.this_machine(folder)
    if name == "cpu":
        gpu_engines.sweep_threads(machine)
    else:
        gpu_engines.compare(machine, *name.split("/"))
    return 0


def run_apart(name: str, folder: str, virtual: bool) -> bool:
    """In a process of its own, so that it starts with an empty card and a crash ends only that part."""
    print(f"\n## {name}\n", flush=True)
    start = time.perf_counter()
    command = [sys.executable, "-u", "-m", "bench.gpu", "--inside", name, "--folder", folder]
    try:
        status = subprocess.call(command + ["--virtual"] * virtual, timeout=PART_SECONDS)
        outcome = f"FAILED with status {status}" if status else "done"
    except subprocess.TimeoutExpired:
        outcome = "STOPPED"
    print(f"\n{name}: {outcome} after {time.perf_counter() - start:.0f} s", flush=True)
    return outcome == "done"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["*"])
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--virtual", action="store_true")
    parser.add_argument("--folder", help="where a generated model of up to 32 GiB is kept meanwhile")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return run_part(arguments.inside, Path(arguments.folder), arguments.virtual)
    known = part_names(arguments.virtual)
    if unknown := [pattern for pattern in arguments.parts if not any(fnmatch(it, pattern) for it in known)]:
        parser.error(f"no part is called {unknown[0]}; see --list")
    names = [name for name in known if any(fnmatch(name, pattern) for pattern in arguments.parts)]
    if arguments.list:
        print(*names, sep="\n")
        return 0
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        failed = [name for name in names if not run_apart(name, folder, arguments.virtual)]
    print(f"\nFailed: {', '.join(failed)}" if failed else f"\nAll {len(names)} parts are done.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
