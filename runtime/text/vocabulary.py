"""What a model's files say about text, in one form for both formats."""

from collections.abc import Mapping
from dataclasses import dataclass

import tokenizers

from runtime.families.settings import Settings

# Many GGUF files name only one stop token. These end an answer in any model that has them.
END_TOKENS: tuple[str, ...] = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
)
END_TOKENS += ("<|call|>", "<|return|>", "<|observation|>", "<|tool_response>")  # mostly after a tool call
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-9, 100),
}


@dataclass(frozen=True)
class Vocabulary:
    label: str
    backend: (
        tokenizers.Tokenizer
    )  # adds no tokens by itself; its control tokens are matched before normalizing
    prefix: tuple[int, ...]  # what goes before a plain prompt, such as BOS
    suffix: tuple[int, ...]
    stop_tokens: frozenset[int]
    chat_template: str | None
    named_tokens: Mapping[str, str]  # bos_token and so on, for the template
    sampling_defaults: dict[str, float]
    # llama.cpp puts BOS before a chat, so some publishers of GGUF files take it out of the template.
    prefix_starts_chat: bool = False


def sampling_defaults(settings: Settings, renamed: Mapping[str, str]) -> dict[str, float]:
    """Recommendations outside an option's range, such as -1 for "off", are left out."""
    defaults: dict[str, float] = {}
    for option, (least, most) in _SAMPLING_RANGES.items():
        value = settings.raw(renamed.get(option, option))
        if type(value) in (int, float) and least <= value <= most:
            defaults[option] = int(value) if option == "top_k" else round(float(value), 6)
    return defaults
