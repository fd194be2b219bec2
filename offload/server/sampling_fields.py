"""Sampling options that both APIs take."""

from typing import Annotated, Any

from pydantic import Field

from offload.model import MOST_LOGPROBS

TopLogprobs = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
RepeatLastN = Annotated[int, Field(ge=-1)]  # 0 is off, -1 the whole context
REPEAT_LAST_N = 64  # the default of llama.cpp and Ollama


def repetition_options(repeat_penalty: float | None, repeat_last_n: int) -> dict[str, Any]:
    return {
        "repetition_penalty": repeat_penalty if repeat_last_n else 1,
        "repetition_window": max(repeat_last_n, 0),
    }
