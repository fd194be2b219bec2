"""Measures RAM read bandwidth and one core's matrix throughput. Importing this imports numba.

Each figure is the best of several short rounds, since other programs can only slow a round down.
"""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from probes.cpu import last_level_cache_bytes
from probes.ram import read_ram

_LINE_WORDS = 8  # one 64-byte cache line
_BLOCK_WORDS = 2**20  # 8 MiB, handed to whichever thread is free
_ROUND_S = 0.02
# (streams, bytes prefetched ahead). Which of them keeps most loads in flight depends on the CPU.
_PATTERNS = ((1, 0), (1, 4096), (2, 2048), (4, 0), (4, 1024), (8, 512))


class ReadMeter:
    """A buffer several times the size of the CPU's caches, and the fastest way found to read it."""

    def __init__(self) -> None:
        wanted_bytes = max(2**29, 6 * last_level_cache_bytes())
        allowed_bytes = read_ram().available_bytes // 3
        self._block_count = max(1, min(wanted_bytes, allowed_bytes) // (8 * _BLOCK_WORDS))
        self.buffer_bytes = self._block_count * _BLOCK_WORDS * 8
        self.is_short = self.buffer_bytes < wanted_bytes // 2  # caches would flatter the result
        # numpy asks for huge pages. Words that all differ cannot be shared or compressed by the system.
        words = np.arange(self._block_count * _BLOCK_WORDS + _LINE_WORDS, dtype=np.uint64)
        self._words = words[-words.ctypes.data % 64 // 8 :]
        self._tickets = itertools.count()  # never restarts, so a block is read again as late as possible
        _read_block(self._words, 0, *_PATTERNS[0])  # compiles

    def read_gbps(self, threads: int, rounds: int = 3) -> float:
        """Takes about 0.12 s, and 0.02 s more for each round."""
        with ThreadPoolExecutor(threads) as pool:
            trials = {pattern: self._round(pool, threads, pattern) for pattern in _PATTERNS}
            best = max(trials, key=trials.__getitem__)
            return max([trials[best], *(self._round(pool, threads, best) for _ in range(rounds))])

    def _round(self, pool: ThreadPoolExecutor, threads: int, pattern: tuple[int, int]) -> float:
        barrier = threading.Barrier(threads)

        def read_until_time(_: int) -> tuple[float, float, int]:
            barrier.wait()
            start = now = time.perf_counter()
            blocks = 0
            while now < start + _ROUND_S:
                _read_block(self._words, next(self._tickets) % self._block_count * _BLOCK_WORDS, *pattern)
                blocks += 1
                now = time.perf_counter()
            return start, now, blocks

        try:
            starts, ends, blocks = zip(*pool.map(read_until_time, range(threads)), strict=True)
        finally:
            barrier.abort()  # after Ctrl-C, frees the threads whose partners never started
        return sum(blocks) * _BLOCK_WORDS * 8 / (max(ends) - min(starts)) / 1e9


def measure_read_gbps(threads: int) -> float:
    """RAM read bandwidth now, for one thread count. Keep a `ReadMeter` instead to measure many times."""
    return ReadMeter().read_gbps(threads)


def thread_counts(cores: int) -> list[int]:
    """Every count to 8, then a few up to `cores`: the curve is smooth there, and each costs time."""
    steps = (12, 16, 24, 32, 48, 64, 96, 128, 192)
    return [count for count in (*range(1, 9), *steps) if count < cores] + [cores]


def measure_core_gflops() -> float:
    """A float32 product whose operands stay in the first-level cache."""
    rows = np.ones(7 * 1024 + 16, np.float32)
    rows = rows[-rows.ctypes.data % 64 // 4 :][: 7 * 1024].reshape(7, 1024)
    repeats = 4000
    _multiply(rows, 1)  # compiles
    best_s = min(_seconds(lambda: _multiply(rows, repeats)) for _ in range(20))
    return 2 * 3 * 4 * 1024 * repeats / best_s / 1e9


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@intrinsic
def _load_line(_: Any, words: Any, index: Any, ahead_bytes: Any) -> Any:
    """Load a whole cache line with the CPU's widest loads, and prefetch the one `ahead_bytes` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, index, ahead_bytes = arguments
        address = builder.gep(context.make_array(signature.args[0])(context, builder, array).data, [index])
        byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], kind)
        ahead = builder.gep(builder.bitcast(address, byte_pointer), [ahead_bytes])
        builder.call(prefetch, [ahead, int32(0), int32(3), int32(1)])  # read, keep close, data
        line = ir.VectorType(ir.IntType(64), _LINE_WORDS)
        loaded = builder.load(builder.bitcast(address, line.as_pointer()), align=8)
        return builder.call(
            builder.module.declare_intrinsic(
                "llvm.vector.reduce.xor.v8i64", (), ir.FunctionType(ir.IntType(64), [line])
            ),
            [loaded],
        )

    return numba.uint64(words, index, ahead_bytes), generate


@numba.njit(nogil=True)
def _read_block(words: np.ndarray, first: int, streams: int, ahead_bytes: int) -> Any:
    stream_words = _BLOCK_WORDS // streams
    folded = np.uint64(0)
    for index in range(first, first + stream_words, _LINE_WORDS):
        for stream in range(streams):
            folded ^= _load_line(words, index + stream * stream_words, ahead_bytes)
    return folded


@numba.njit(nogil=True, fastmath=True)
def _multiply(rows: np.ndarray, repeats: int) -> Any:
    """Rows 0-2 against rows 3-6: twelve sums in registers, for seven loads."""
    total = np.float32(0)
    for _ in range(repeats):
        a = b = c = d = e = f = g = h = i = j = k = m = np.float32(0)
        for n in range(rows.shape[1]):
            x, y, z = rows[0, n], rows[1, n], rows[2, n]
            p, q, r, s = rows[3, n], rows[4, n], rows[5, n], rows[6, n]
            a, b, c, d = a + x * p, b + x * q, c + x * r, d + x * s
            e, f, g, h = e + y * p, f + y * q, g + y * r, h + y * s
            i, j, k, m = i + z * p, j + z * q, k + z * r, m + z * s
        total += a + b + c + d + e + f + g + h + i + j + k + m
    return total
