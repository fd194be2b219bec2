"""The step descriptor: one int32 buffer from which operations learn what the batch holds."""

from enum import IntEnum
from math import prod
from typing import NamedTuple

from placement.plan import Limits
from placement.spec import ModelSpec


class Rows(IntEnum):
    """Which rows an operation works on; also its index in the descriptor's `counts`."""

    TOKENS = 0  # every token of the step
    OUTPUTS = 1  # the tokens whose logits are wanted
    LOGITS = 2  # the slice of the outputs that the head is working on


class Field(NamedTuple):
    offset: int  # in 4-byte words
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + prod(self.shape)


class StepLayout(NamedTuple):
    """The tokens of a sequence are adjacent and in order of position."""

    counts: Field  # [Rows]
    logit_rows: Field  # indices into the outputs
    output_rows: Field  # indices into the tokens
    token_ids: Field
    positions: Field
    sequences: Field  # each token's row of `page_tables`
    page_tables: Field  # [sequence][position // PAGE_TOKENS]; the same for every layer without a window
    # The same for layers with a window, which have their own pages. Entries wholly before it are stale.
    window_tables: Field
    state_sources: Field  # [sequence]: the slot of recurrent state that it continues; -1 for zeros
    state_targets: Field  # [token]: the slot that gets the state after it, possibly the source; -1 for none
    rotations: Field  # float32 [token][rope][cosines, sines][pair]
    window_pages: int  # how many there are; 0 if no layer has a window
    recurrent: bool  # whether any layer reads the two fields of state

    @property
    def words(self) -> int:
        return self.rotations.end


def step_layout(spec: ModelSpec, limits: Limits) -> StepLayout:
    pairs = max(len(rope.frequencies) for rope in spec.ropes)
    shapes = [
        (len(Rows) + 1,),  # padded to 16 bytes
        (limits.logit_rows,),
        *[(limits.chunk,)] * 4,
        *[(limits.parallel, limits.sequence_pages)] * 2,
        (limits.parallel,),
        (limits.chunk,),
        (limits.chunk, len(spec.ropes), 2, pairs),
    ]
    fields: list[Field] = []
    for shape in shapes:
        fields.append(Field(fields[-1].end if fields else 0, shape))
    window_pages = limits.window_pages(spec.window) if spec.window else 0
    return StepLayout._make([*fields, window_pages, spec.recurrent])
