"""Persistent threads that run a recorded program without Python.

A program is int64 pairs (kernel, record), ended by a zero kernel. `kernel(record, PREPARE, threads, scratch)`
returns a count of work units, and `kernel(record, first, last, scratch)` does some of them. Threads claim
units as they come free and wait for the work, never for each other, so a slow or absent thread holds up
only what it has claimed. Whoever finishes an operation opens the next.
"""

import ctypes
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from placement.cpu_scratch import THREAD_BYTES
from runtime.cpu.addresses import Record, atomic_add, atomic_load, call, compare_exchange, exchange, int64s
from runtime.cpu.compiler import entry_point, inline, routine, target

PREPARE = -1
_SPINS = 10_000  # a few hundred microseconds: longer than the gap between two tokens

# Shared words, by offset. Those that change often have their own cache lines.
_TICKET = 0  # units << 32 | first unclaimed unit
_ENTRY = 8  # the open operation
_UNFINISHED = 128  # its units that are not done
_RUNNING, _CANCELLED, _CLOSED = 256, 264, 272
_SETTINGS = 384
_ASLEEP = 512  # for each thread
_TEAM = Record("threads scratch locks acquire release")
_team = _TEAM.at


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class Team:
    """The calling thread is member 0: it works while it waits."""

    def __init__(self, scratch: np.ndarray):
        threads = len(scratch)
        self._words = np.zeros(_ASLEEP // 8 + threads, np.int64)
        self._shared = self._words.ctypes.data
        # CPython's plain locks need no GIL and exist on every system. A held one is where a member sleeps.
        acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)
        allocate = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
        self._locks = np.array([allocate() for _ in range(threads)], np.int64)
        for lock in self._locks.tolist():
            acquire(lock, 0)
        settings = _TEAM(
            threads=threads,
            scratch=scratch.ctypes.data,
            locks=self._locks.ctypes.data,
            acquire=ctypes.cast(acquire, ctypes.c_void_p).value or 0,
            release=ctypes.cast(release, ctypes.c_void_p).value or 0,
        ).view(np.int64)
        self._words[_SETTINGS // 8 :][: len(settings)] = settings
        self._command = entry_point(_command, 3)
        self._workers = [
            threading.Thread(
                target=self._serve, args=(member, scratch), name=f"offload-{member}", daemon=True
            )
            for member in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def start(self, program: np.ndarray) -> None:
        self.finish()
        self._command(self._shared, _START, program.ctypes.data)

    def finish(self) -> None:
        """Work until the program ends. An interrupt abandons it after the open operation."""
        try:
            while self._words[_RUNNING // 8]:
                self._command(self._shared, _WORK, 0)
        except BaseException:
            self._words[_CANCELLED // 8] = 1
            self.finish()
            raise

    def close(self) -> None:
        self.finish()
        self._command(self._shared, _CLOSE, 0)
        for worker in self._workers:
            worker.join()
        for lock in self._locks.tolist():
            _python_function("PyThread_free_lock", None, ctypes.c_void_p)(lock)

    def _serve(self, member: int, _scratch: np.ndarray) -> None:
        self._command(self._shared, _WORK, member)


_START, _WORK, _CLOSE = range(3)
_BATCHES = 200  # after this many, member 0 returns to Python, which may have a signal to handle


def _command(shared: int, command: int, argument: int) -> int:
    if command == _START:
        exchange(shared + _CANCELLED, 0)
        exchange(shared + _RUNNING, 1)
        _open(shared, argument, 0)
    elif command == _WORK:
        _work(shared, argument)
    else:
        exchange(shared + _CLOSED, 1)
        _wake(shared, 1, _team(shared + _SETTINGS).threads)
    return 0


@routine
def _work(shared: int, member: int) -> None:
    team = _team(shared + _SETTINGS)
    spins = batches = 0
    while not _may_leave(shared, member):
        ticket = atomic_load(shared + _TICKET)
        first, left = ticket & 0xFFFFFFFF, _unclaimed(ticket)
        if left:
            # Large shares first keep memory streaming; small ones last let all finish together.
            share = left if team.threads == 1 else max(1, left // (2 * team.threads))
            if compare_exchange(shared + _TICKET, ticket, ticket + share) != ticket:
                continue
            entry = atomic_load(shared + _ENTRY)
            call(
                int64s(entry)[0], int64s(entry)[1], first, first + share, team.scratch + member * THREAD_BYTES
            )
            if atomic_add(shared + _UNFINISHED, -share) == share:
                _open(shared, entry + 16, member)
            spins, batches = 0, batches + 1
            if member == 0 and batches == _BATCHES:
                return
        elif spins < _SPINS:
            spins += 1
            _pause()
        else:
            spins = 0
            _sleep(shared, member)


@routine
def _open(shared: int, entry: int, member: int) -> None:
    """Offer the first operation from `entry` on that has work to share; do any smaller ones here."""
    team = _team(shared + _SETTINGS)
    scratch = team.scratch + member * THREAD_BYTES
    while int64s(entry)[0] and not atomic_load(shared + _CANCELLED):
        kernel, record = int64s(entry)[0], int64s(entry)[1]
        units = call(kernel, record, PREPARE, team.threads, scratch)
        if units > 1:
            int64s(shared + _ENTRY)[0], int64s(shared + _UNFINISHED)[0] = entry, units
            exchange(shared + _TICKET, units << 32)
            _wake(shared, 0, min(units, team.threads))
            return
        if units == 1:
            call(kernel, record, 0, 1, scratch)
        entry += 16
    exchange(shared + _RUNNING, 0)
    _wake(shared, 0, 1)


@inline
def _unclaimed(ticket: int) -> int:
    return (ticket >> 32) - (ticket & 0xFFFFFFFF)


@inline
def _may_leave(shared: int, member: int) -> bool:
    return atomic_load(shared + _CLOSED) == 1 if member else atomic_load(shared + _RUNNING) == 0


@inline
def _sleep(shared: int, member: int) -> None:
    """Whoever clears a member's flag settles its sleep: a waker by releasing the lock, or the member itself."""
    team, flag = _team(shared + _SETTINGS), shared + _ASLEEP + 8 * member
    exchange(flag, 1)
    needed = _unclaimed(atomic_load(shared + _TICKET)) > 0 or _may_leave(shared, member)
    if not (needed and exchange(flag, 0)):
        call(team.acquire, int64s(team.locks)[member], 1)


@inline
def _wake(shared: int, first: int, last: int) -> None:
    team = _team(shared + _SETTINGS)
    for member in range(first, last):
        flag = shared + _ASLEEP + 8 * member
        if atomic_load(flag) and exchange(flag, 0):
            call(team.release, int64s(team.locks)[member])


@intrinsic
def _pause(_typing: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        on_x86 = target()[0].startswith("x86")
        if on_x86 or target()[0].startswith(("aarch64", "arm64")):
            name, arguments = (
                ("llvm.x86.sse2.pause", []) if on_x86 else ("llvm.aarch64.isb", [ir.IntType(32)(15)])
            )
            kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
        return context.get_dummy_value()

    return types.void(), emit
