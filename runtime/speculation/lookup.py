"""Guesses that the text goes on as it did the last time that it ended the same way."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 20)
FIRST_ODDS = (0.15, 0.3, 0.45, 0.55, 0.7, 0.85, 0.93)  # assumed for each, until there are counts


class Match(NamedTuple):
    token: int
    grade: int  # index of the longest of MATCH_LENGTHS that matched


class Lookup:
    """For one sequence. A token is held as a character, so that `str.rfind` does the searching."""

    def __init__(self, tokens: Sequence[int]):
        """`tokens` may grow."""
        self._tokens, self._text = tokens, ""

    def match(self, guesses: Sequence[int]) -> Match | None:
        """What follows the sequence and then `guesses`."""
        tokens = self._tokens
        self._text += _as_text(tokens[len(self._text) :])
        text = self._text + _as_text(guesses)
        end, grade = len(text) - 1, -1
        for length in MATCH_LENGTHS:  # a longer match cannot end later than a shorter one
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, grade = start + length, grade + 1
        if grade < 0:
            return None
        return Match(tokens[end] if end < len(tokens) else guesses[end - len(tokens)], grade)


def _as_text(tokens: Sequence[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
