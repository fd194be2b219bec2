"""A model whose logits are a hash of the tokens in its KV pages, so a wrong page changes the text."""

import zlib

import numpy as np

from placement.plan import PAGE_TOKENS

VOCABULARY = 50


def logits_after(tokens):
    seed = zlib.crc32(np.asarray(tokens, np.int64).tobytes())
    return np.random.default_rng(seed).standard_normal(VOCABULARY, np.float32)


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens


class FakeRunner:
    """Keeps a clock: a step costs `step_seconds`, and each token in it `token_seconds(position)`."""

    def __init__(self, limits, step_seconds=1.0, token_seconds=lambda position: 0.3):
        self.limits, self.step_seconds, self.token_seconds = limits, step_seconds, token_seconds
        self.cache = np.full((limits.pages, PAGE_TOKENS), -1)
        self.steps = []  # each a list of (position, tokens)
        self.seconds, self.closed = 0.0, False
        self.before_output = lambda: None

    def run(self, spans):
        assert not self.closed
        assert 0 < len(spans) <= self.limits.parallel
        assert sum(len(span.tokens) for span in spans) <= self.limits.chunk
        self.steps.append([(span.position, len(span.tokens)) for span in spans])
        self.seconds += self.step_seconds
        for span in spans:
            positions = np.arange(span.position, span.position + len(span.tokens))
            assert positions[-1] < self.limits.context and 0 <= span.outputs <= len(positions)
            pages = np.array(span.pages)[positions // PAGE_TOKENS]
            assert not any(set(pages) & set(other.pages) for other in spans if other is not span)
            self.cache[pages, positions % PAGE_TOKENS] = span.tokens
            self.seconds += sum(map(self.token_seconds, positions))
        for span in spans:
            end = span.position + len(span.tokens)
            for length in range(end - span.outputs + 1, end + 1):
                self.before_output()
                yield logits_after(self.cache[span.pages].ravel()[:length])[None]

    def close(self):
        self.closed = True

    @property
    def computed_tokens(self):
        return sum(count for step in self.steps for _, count in step)
