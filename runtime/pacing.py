"""How many prompt tokens may join a step in which others wait for their next token.

A prompt token costs a third of a decode step on a CPU and a hundredth on a GPU, and more the deeper it lies.
So the share follows the clock.
"""

from collections import deque

PAUSE_STEPS = 5  # a step with prompt tokens aims to last this many plain decode steps
LEAST_SHARE = 2
_FIRST_SHARE = 8
_RETIME_STEPS = 32  # after this many steps with prompt tokens, one goes without


class Pacer:
    def __init__(self, chunk: int):
        self._chunk, self._share = chunk, float(_FIRST_SHARE)
        self._decode_seconds: deque[float] = deque(maxlen=3)
        self._steps_until_retiming = 0

    @property
    def share(self) -> int:
        """0 when a plain decode step has to be timed first."""
        return int(self._share) if self._steps_until_retiming else 0

    def record(self, decode_tokens: int, prompt_tokens: int, seconds: float) -> None:
        if not decode_tokens:  # whoever decodes next may do so at another speed
            self._decode_seconds.clear()
            self._steps_until_retiming, self._share = 0, min(self._share, _FIRST_SHARE)
        elif not prompt_tokens:
            self._decode_seconds.append(seconds)
            self._steps_until_retiming = _RETIME_STEPS
            self._share = max(
                self._share / 2, min(self._share, _FIRST_SHARE)
            )  # the next prompt may be deeper
        else:
            self._steps_until_retiming -= 1
            affordable = prompt_tokens * PAUSE_STEPS * min(self._decode_seconds) / max(seconds, 1e-9)
            self._share = max(LEAST_SHARE, min(affordable, 2 * self._share, self._chunk))
