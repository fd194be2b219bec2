"""The forms in which keys and values are cached. q8 and q4 take as many bytes as GGML's q8_0 and q4_0.

A page holds one head's values and then its keys, for 32 tokens. Values are [token][dimension] and keys
[dimension][token], in these items:

    f16   float16
    fp8   float8 e4m3fn, rounded to nearest even; magnitudes over 448 saturate
    q8    int8 from -127 to 127, times a scale of peak magnitude / 127
    q4    a nibble n stands for (n - 8) * scale, where scale is the signed peak / -8 and n is at most 15

In q8 and q4 a scale covers a block of 32 dimensions of one token, the last block padded with zeros. A code is
the nearest one for the scale as stored. The scales follow all the codes as float16 [block][token]. A byte of
q4 holds dimension j of its block in the low nibble and dimension j + 16 in the high, so a block has 16 items.
"""

from typing import NamedTuple


class KvType(NamedTuple):
    block: int  # values
    block_bytes: int

    def head_bytes(self, head_size: int) -> int:
        """One token's key, or its value, for one head."""
        return -(-head_size // self.block) * self.block_bytes


KV_TYPES = {"f16": KvType(1, 2), "fp8": KvType(1, 1), "q8": KvType(32, 34), "q4": KvType(32, 18)}
