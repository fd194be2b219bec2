"""llama.cpp through llama-cpp-python, which a plain `pip install` builds for this processor."""

from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np

from bench.rounds import rate


class Peer:
    def __init__(self, path: Path, context: int, threads: int, flash: bool, **options: object):
        self.llama = llama_cpp.Llama(
            str(path), n_ctx=context, n_threads=threads, n_threads_batch=threads,
            flash_attn=flash, verbose=False, **options,
        )  # fmt: skip

    def feed(self, tokens: Sequence[int], depth: int, step: int) -> float:
        """Tokens a second for `tokens`, `step` at a time, after `depth` already fed. No sampling."""
        if self.llama._is_hybrid and depth < self.llama.n_tokens:  # recurrent state cannot go back
            earlier = self.llama.input_ids[:depth].tolist()
            self.llama.reset()
            self.llama.eval(earlier)
        self.llama.n_tokens = depth
        steps = [tokens[first : first + step] for first in range(0, len(tokens), step)]
        return rate(len(tokens), lambda: [self.llama.eval(some) for some in steps])

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Needs `logits_all=True`."""
        self.feed(tokens, 0, len(tokens))
        return self.llama.scores[: len(tokens)].copy()

    def close(self) -> None:
        self.llama.close()
