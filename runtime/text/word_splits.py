"""How each byte-level BPE splits text into words, by the name that a GGUF file gives (tokenizer.ggml.pre).

Names and patterns agree with llama.cpp's src/llama-vocab.cpp. Where it only approximates the model's
tokenizer.json (letter classes, NFC), the tokenizer.json is followed.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class WordSplit:
    patterns: tuple[str, ...]  # each splits the pieces that the one before left
    whole_words: bool = False  # a word that is a token is taken without merging
    nfc: bool = False
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _DIGIT,
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}\x{16e40}-\x{1dfff}]]+",  # cased, but not Georgian or math
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CODER[3],
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_SPLITS = {
    "default": WordSplit((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": WordSplit((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion granite-docling": WordSplit((_GPT2,)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b": WordSplit((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": WordSplit(
        _by_letters(_THREE_DIGITS), whole_words=True, adds_bos=True
    ),
    "glm4 glm5": WordSplit(_by_letters(_THREE_DIGITS), whole_words=True),
    "dbrx smaug-bpe": WordSplit(_by_letters(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen": WordSplit(_by_letters(_DIGIT), nfc=True),
    "qwen35": WordSplit(_by_letters(_DIGIT, r"\p{L}\p{M}"), nfc=True),
    "stablelm2 megrez": WordSplit(_by_letters(_DIGIT)),
    "gpt-4o llama4": WordSplit(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    "tekken pixtral": WordSplit(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "deepseek-coder": WordSplit(_DEEPSEEK_CODER),
    "deepseek-llm": WordSplit(_DEEPSEEK_LLM),
    "deepseek-v3": WordSplit(_DEEPSEEK_V3),
}
_BY_NAME = {name: split for names, split in _SPLITS.items() for name in names.split()}


def word_split(name: str, architecture: str) -> WordSplit | None:
    # The converter takes Granite 3 for "refact", but its tokenizer.json does not cut out digits first.
    if name == "refact" and architecture.startswith("granite"):
        name = "gpt-2"
    return _BY_NAME.get(name)
