"""The arguments that commands share. Their values go to `offload.options.Options`, which checks them."""

from typing import Annotated, Any

import typer


def _option(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_text)


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder, org/repo, org/repo:Q4_K_M or ollama:NAME.",
        show_default=False,
    ),
]
Context = Annotated[
    str | None, _option("--context", "N", "Tokens per request, such as 8192 or 32k. Never reduced.")
]
Vram = Annotated[str | None, _option("--vram", "SIZE", "Use at most this much of each card, such as 6GB.")]
Ram = Annotated[str | None, _option("--ram", "SIZE", "Use at most this much RAM.")]
Reserve = Annotated[
    str | None, _option("--reserve", "SIZE", "VRAM of each card to leave for other programs.")
]
GpuLayers = Annotated[
    str | None, _option("--gpu-layers", "N", "Whole layers on the GPU, obeyed or refused; or auto.")
]
KvType = Annotated[str, _option("--kv-type", "TYPE", "The attention cache: f16, or the lossy fp8, q8 or q4.")]
Quant = Annotated[str | None, _option("--quant", "TYPE", "Quantize a 16-bit checkpoint, such as to Q8_0.")]
Parallel = Annotated[int, _option("--parallel", "N", "Requests at once, each with the whole context.")]
KvTokens = Annotated[
    str | None, _option("--kv-tokens", "N", "KV that parallel requests share; never less than one context.")
]
Draft = Annotated[
    str, _option("--draft", "auto|off|lookup|MODEL", "What guesses ahead. The model checks each token.")
]
Threads = Annotated[int | None, _option("--threads", "N", "CPU threads.")]
Hardware = Annotated[
    str | None, _option("--hardware", "NAME|FILE", "Plan for another machine, such as rtx3060.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
