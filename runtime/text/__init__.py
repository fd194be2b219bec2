"""Text to tokens and back, for the same paths as runtime.files."""

from pathlib import Path

from runtime.files import entry_file
from runtime.files.formats import CONFIG_NAME
from runtime.text.folder_vocabulary import folder_vocabulary
from runtime.text.gguf_vocabulary import gguf_vocabulary
from runtime.text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]


def load_tokenizer(path: Path) -> Tokenizer:
    entry = entry_file(path)
    return Tokenizer(folder_vocabulary(entry) if entry.path.name == CONFIG_NAME else gguf_vocabulary(entry))
