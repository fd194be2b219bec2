"""Whether this machine's software lets a card run the Triton kernels. Planning asks, so torch stays out."""

import hashlib
import os
import shutil
import sys
import sysconfig
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from probes.cache import cache_folder, read_cached
from probes.gpu_process import torch_build
from probes.hardware import Gpu, Hardware

VERDICTS = "kernel-check"  # in the cache: {"passed": kinds of launch, "fault": text or None}
PLAIN_TORCH_NOTE = "%s runs on plain torch kernels, which are far slower than Triton's: %s"


def with_triton_faults(hardware: Hardware) -> Hardware:
    """This machine, with what is known to keep each card from Triton."""
    gpus = (it if it.why_no_triton else replace(it, triton_fault=_known_fault(it)) for it in hardware.gpus)
    return replace(hardware, gpus=tuple(gpus))


def card_identity(name: str) -> str:
    """A card, and the software between it and Triton."""
    from probes import nvml

    return f"{name}, driver {nvml.driver_version()}, torch {torch_build()[0]}"


def verdict_key(identity: str) -> tuple[str, str]:
    sources = sorted((Path(__file__).parent / "triton_kernels").glob("*.py"))
    if (triton := find_spec("triton")) and triton.origin:
        sources.append(Path(triton.origin))  # which states its version
    return identity, hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def with_remedy(remembered_fault: str) -> str:
    return f"{remembered_fault}. To check again, delete {cache_folder() / VERDICTS}-*.json"


def _known_fault(gpu: Gpu) -> str:
    if missing := _missing_software():
        return missing
    verdict = read_cached(VERDICTS, verdict_key(card_identity(gpu.name)))
    return with_remedy(verdict["fault"]) if verdict and verdict["fault"] else ""


def _missing_software() -> str:
    """Triton compiles a Python module in C when it first meets a card. Its Windows build has a compiler."""
    windows = sys.platform == "win32"
    if not find_spec("triton"):
        return f"Triton is missing; pip install {'triton-windows' if windows else 'triton'}"
    if not (windows or "CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    scheme = sysconfig.get_default_scheme().replace(
        "posix_local", "posix_prefix"
    )  # as Triton looks on Debian
    if not (windows or Path(sysconfig.get_path("include", scheme), "Python.h").exists()):
        return "Triton needs Python's headers; install python3-dev or the like"
    return ""
