"""The forms in which keys and values are cached. q8 and q4 have the blocks of GGML's q8_0 and q4_0."""

from typing import NamedTuple


class KvType(NamedTuple):
    block: int  # values
    block_bytes: int

    def head_bytes(self, head_size: int) -> int:
        """One token's key, or its value, for one head."""
        return -(-head_size // self.block) * self.block_bytes


KV_TYPES = {"f16": KvType(1, 2), "fp8": KvType(1, 1), "q8": KvType(32, 34), "q4": KvType(32, 18)}
