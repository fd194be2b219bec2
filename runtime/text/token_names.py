"""Whether two models mean the same by their token ids, without building either's tokenizer."""

from pathlib import Path

from probes.errors import ModelError
from runtime.files import entry_file
from runtime.files.formats import CONFIG_NAME
from runtime.files.gguf_header import Strings, read_gguf
from runtime.files.model_file import read_json
from runtime.text.folder_vocabulary import TOKENIZER_NAME

LEAST_SHARED = 0.95  # the models of a family differ in a few control tokens


def token_names(path: Path) -> dict[int, str]:
    entry = entry_file(path)
    if entry.path.name != CONFIG_NAME:
        tokens = read_gguf(entry).metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, Strings):
            return dict(enumerate(tokens.decode()))
    elif file := entry.beside(TOKENIZER_NAME):
        match read_json(file):
            case {"model": {"vocab": dict(ids)}}:
                return {index: name for name, index in ids.items() if isinstance(index, int)}
    raise ModelError(f"{path} has no vocabulary that a draft's could be compared with; use --draft lookup")


def same_tokens(names: dict[int, str], others: dict[int, str]) -> bool:
    return len(names.items() & others.items()) >= LEAST_SHARED * max(len(names), len(others), 1)
