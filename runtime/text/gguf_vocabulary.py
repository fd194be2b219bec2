"""The tokenizer of a GGUF file, rebuilt from its vocabulary: byte-level BPE or SentencePiece."""

from enum import IntEnum

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from probes.errors import ModelError
from runtime.families.settings import Settings, printable, quoted
from runtime.files.gguf_header import Strings, read_gguf
from runtime.files.model_file import ModelFile
from runtime.text.piece_merges import piece_merges
from runtime.text.text_stream import SPACE_MARK
from runtime.text.vocabulary import END_TOKENS, Vocabulary, sampling_defaults
from runtime.text.word_splits import WordSplit, word_split

_NAMED_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PHI_PLAIN_TOKENS = ("<unk>", "<s>", "<|endoftext|>")
_GEMMA_SAMPLING = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}
_QWEN_SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
# What the makers recommend, for files that were converted before GGUF could record it.
_FAMILY_SAMPLING: dict[str, dict[str, float]] = {
    **dict.fromkeys(("gemma3", "gemma4"), _GEMMA_SAMPLING),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen35", "qwen35moe"), _QWEN_SAMPLING),
    "gpt-oss": {"temperature": 1.0, "top_p": 1.0},
}


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def gguf_vocabulary(file: ModelFile) -> Vocabulary:
    metadata = Settings(str(file.path), read_gguf(file).metadata)
    settings = metadata.under("tokenizer.ggml.")
    settings.expect("model", "gpt2", "llama", "gemma4")
    settings.expect("remove_extra_whitespaces", False)
    tokens = _strings(settings, "tokens")
    kinds = settings.items("token_type", int, len(tokens)) or (_Kind.NORMAL,) * len(tokens)
    # Padding such as [PAD151700] has no text.
    tokens = ["" if kind == _Kind.UNUSED else token for token, kind in zip(tokens, kinds, strict=True)]
    architecture, is_byte_level = metadata.text("general.architecture", ""), settings.text("model") == "gpt2"
    if not is_byte_level:
        settings = settings.with_defaults(_SENTENCEPIECE_IDS)
        backend, adds_bos = _sentencepiece(settings, tokens, kinds), True
    else:
        split = _word_split(settings, architecture)
        backend, adds_bos = _byte_level(settings, tokens, split), split.adds_bos
    _add_whole_tokens(backend, tokens, kinds, eat_spaces=architecture == "phi3" and not is_byte_level)
    ids = {  # old files write -1, or its unsigned form, for a token that they lack
        role: index
        for role in (*_NAMED_TOKENS, "eot", "eom")
        if type(index := settings.raw(f"{role}_token_id")) is int and 0 <= index < len(tokens)
    }
    ends = (backend.token_to_id(token) for token in END_TOKENS)
    stop_tokens = {*ends, *(ids.get(role) for role in ("eos", "eot", "eom"))}
    return Vocabulary(
        label=settings.label,
        backend=backend,
        prefix=(ids["bos"],) if "bos" in ids and settings.flag("add_bos_token", adds_bos) else (),
        suffix=(ids["eos"],) if "eos" in ids and settings.flag("add_eos_token", False) else (),
        stop_tokens=frozenset(token for token in stop_tokens if token is not None),
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        named_tokens={name: tokens[ids[role]] for role, name in _NAMED_TOKENS.items() if role in ids},
        sampling_defaults=sampling_defaults(metadata.under("general.sampling."), _SAMPLING_KEYS)
        or dict(_FAMILY_SAMPLING.get(architecture, {})),
        prefix_starts_chat=True,
    )


def _word_split(settings: Settings, architecture: str) -> WordSplit:
    if not settings.has("pre"):
        raise ModelError(
            f"{settings.label} does not name its pre-tokenizer, so text would be split wrongly; "
            "download a newer conversion"
        )
    if (split := word_split(name := settings.text("pre"), architecture)) is None:
        raise ModelError(
            f"{settings.label} uses the pre-tokenizer {quoted(name)}, which offload does not know; "
            "use the model's Hugging Face folder"
        )
    return split


def _byte_level(settings: Settings, tokens: list[str], split: WordSplit) -> tokenizers.Tokenizer:
    settings.expect("add_space_prefix", False)
    backend = _bpe(settings, tokens, _listed_merges(settings), ignore_merges=split.whole_words)
    if split.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(settings: Settings, tokens: list[str], kinds: tuple[int, ...]) -> tokenizers.Tokenizer:
    unknown = tokens[settings.count("unknown_token_id", least=0, most=len(tokens) - 1)]
    if settings.text("model") == "gemma4":
        merges = _listed_merges(settings)
    else:
        merges = _merges_by_score(tokens, kinds, settings.items("scores", float, len(tokens)))
    backend = _bpe(settings, tokens, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)
    mark_spaces, unmark_spaces = normalizers.Replace(" ", SPACE_MARK), decoders.Replace(SPACE_MARK, " ")
    if settings.flag("add_space_prefix", True):
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE_MARK), mark_spaces])
        backend.decoder = decoders.Sequence([unmark_spaces, decoders.Fuse(), decoders.Strip(" ", left=1)])
    else:
        backend.normalizer, backend.decoder = mark_spaces, unmark_spaces
    return backend


def _listed_merges(settings: Settings) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in _strings(settings, "merges")]


def _merges_by_score(
    tokens: list[str], kinds: tuple[int, ...], scores: tuple[float, ...]
) -> list[tuple[str, str]]:
    if len({score for score, kind in zip(scores, kinds, strict=False) if kind == _Kind.NORMAL}) < 2:
        scores = tuple(range(0, -len(tokens), -1))  # a file made from a tokenizer.json has only the order
    pieces = zip(tokens, kinds, scores, strict=True)
    return piece_merges({token: score for token, kind, score in pieces if kind == _Kind.NORMAL})


def _bpe(
    settings: Settings,
    tokens: list[str],
    merges: list[tuple[str, str]],
    **options: object,
) -> tokenizers.Tokenizer:
    ids = dict(
        zip(reversed(tokens), reversed(range(len(tokens))), strict=True)
    )  # a repeated text: its first id
    try:
        return tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{settings.label} has a damaged vocabulary: {printable(str(error))}") from None


def _add_whole_tokens(
    backend: tokenizers.Tokenizer, tokens: list[str], kinds: tuple[int, ...], eat_spaces: bool
) -> None:
    """Tokens that are matched in the text before it is split. Control tokens print as nothing.

    In Phi-3 most of them take the white space that follows along.
    """
    control = {*END_TOKENS, "<start_of_turn>", "<|im_start|>"}  # some files mark these as plain text
    backend.add_tokens(
        [
            AddedToken(
                token,
                rstrip=eat_spaces and token not in _PHI_PLAIN_TOKENS,
                normalized=False,
                special=kind != _Kind.USER_DEFINED or token in control,
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if _Kind.UNKNOWN <= kind <= _Kind.USER_DEFINED or token in control
        ]
    )


def _strings(settings: Settings, key: str) -> list[str]:
    if not isinstance(strings := settings.raw(key), Strings):
        raise ModelError(f"{settings.label} holds no tokenizer (tokenizer.ggml.{key} is missing)")
    return strings.decode()
