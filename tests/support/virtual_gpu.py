"""A GPU made of RAM, behind the driver's interface. It proves logic, never speed.

Its memory has a hard capacity and is poisoned when fresh. Queued work runs late, and lanes run in any
order that the marks allow, so a missing wait gives a wrong answer.
"""

import random
import sys
import threading
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runtime.device import Lane
from runtime.gpu.device import GpuDevice
from runtime.gpu.driver import Driver
from runtime.gpu.operands import rows_of
from runtime.gpu.torch_kernels import TorchKernels

POISON = 0xFF  # NaN as any float, -1 as an integer


class ForeignOperandError(AssertionError):
    """A kernel was given a tensor that is not in its GPU's memory."""


class Memory(TorchDispatchMode):
    """Counts every live allocation, torch's temporaries included, knowing nothing of the plan."""

    def __init__(self, capacity_bytes):
        super().__init__()
        self.capacity_bytes, self.used_bytes, self.peak_bytes = capacity_bytes, 0, 0
        self._sizes = {}  # by address

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._sizes

    def adopt(self, tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self._sizes:
            if self.used_bytes + storage.nbytes() > self.capacity_bytes:
                raise torch.OutOfMemoryError("virtual GPU out of memory")
            self._sizes[storage.data_ptr()] = storage.nbytes()
            self.used_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)
            weakref.finalize(storage, self._free, storage.data_ptr())

    def _free(self, address):
        self.used_bytes -= self._sizes.pop(address)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is not torch.ops.aten.lift_fresh.default:  # which is how torch.tensor(...) arrives
            for tensor in _tensors_in((*args, *kwargs.values())):
                if tensor.is_meta or (tensor.numel() and not self.holds(tensor)):
                    raise ForeignOperandError(f"{operator} was given a tensor that lives elsewhere")
        result = operator(*args, **kwargs)
        for tensor in _tensors_in([result]):
            if not tensor.is_meta:
                self.adopt(tensor)
                if "empty" in operator.__name__:
                    tensor.untyped_storage().fill_(POISON)
        return result


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class CapturableKernels(TorchKernels):
    """Stands in for Triton: holds the executor to what kernels that run from graphs rely on."""

    def launch(self, operation, tensors, step, tokens):
        count = int(tensors["step"][step.layout.counts.offset + rows_of(operation)])
        assert count == step.counts[rows_of(operation)], "the GPU's descriptor is stale"
        assert count <= tokens, "the launch grid is too small"
        super().launch(operation, tensors, step, tokens)


@dataclass(eq=False)
class Mark:
    lane: Lane
    reached: bool = False


@dataclass
class Behaviour:
    """How the virtual GPUs of a test behave, and how they fail."""

    seed: int = 0
    order: tuple | None = None  # lanes by priority; None draws a lane for each item
    eager: bool = False  # work runs as soon as it can, not as late
    watched: bool = True  # count temporaries and check operands, which is slow
    kernels: type | None = CapturableKernels  # the fast ones
    pin_limit_bytes: int = sys.maxsize
    capacity_bytes: dict = field(default_factory=dict)  # by device; otherwise its budget less overhead
    ignored_wait: str | None = None  # one of `VirtualDriver.wait_sites`
    failures: set = field(default_factory=set)  # which of the calls that can run out of memory do
    fallible_calls: int = 0


class VirtualDriver(Driver):
    def __init__(self, capacity_bytes, behaviour=None, pinned=None):
        super().__init__("cpu")
        self.behaviour = behaviour or Behaviour()
        self.memory = Memory(capacity_bytes)
        self.counters = Counter()
        self.uploads = Counter()  # bytes, by the address in RAM that they came from
        self.wait_sites = set()  # each place in the runtime that has waited for something
        self._pinned = {} if pinned is None else pinned  # ranges of addresses, with who pinned them
        self._random = random.Random(self.behaviour.seed)
        self._queues = {lane: deque() for lane in Lane}
        self._lock = threading.RLock()  # weights are written from several threads

    def identity(self):
        return f"virtual {self.behaviour.kernels.__name__}"

    def fast_kernels(self, plan):
        return self.behaviour.kernels and self.behaviour.kernels(plan)

    def free_bytes(self):
        self._may_fail()
        return self.memory.capacity_bytes - self.memory.used_bytes

    def allocate(self, size_bytes):
        self._may_fail()
        arena = torch.full((size_bytes,), POISON, dtype=torch.uint8)
        self.memory.adopt(arena)
        return arena

    def pin(self, memory):
        self._may_fail()
        wanted = range(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        if any(wanted.start in held for held in self._pinned):
            return True
        overlaps = any(held.start in wanted for held in self._pinned)
        if overlaps or memory.nbytes > self.behaviour.pin_limit_bytes:
            return False
        self._pinned[wanted] = self
        return True

    def copy(self, lane, target, source):
        if not source.numel():
            return
        uploading = self.memory.holds(target)
        if uploading == self.memory.holds(source):
            raise ForeignOperandError("a copy must have one end in RAM and one on this GPU")
        assert (target.shape, target.dtype) == (source.shape, source.dtype), "a copy overruns its buffer"
        address = (source if uploading else target).data_ptr()
        self.counters[f"{lane.name.lower()}_{'up' if uploading else 'down'}_bytes"] += source.nbytes
        self.counters["unpinned_bytes"] += source.nbytes * all(address not in held for held in self._pinned)
        self.uploads[address] += source.nbytes * uploading
        self._queue(lane, lambda: target.copy_(source))

    def run(self, work):
        self._may_fail()
        self.counters["launches"] += 1
        self._queue(Lane.COMPUTE, lambda: self._execute(work))

    def capture(self, work):
        self._may_fail()
        self.counters["captures"] += 1

        def replay():
            self.counters["replays"] += 1
            self._queue(Lane.COMPUTE, lambda: self._execute(work))

        return replay

    def mark(self, lane):
        mark = Mark(lane)
        self._queue(lane, lambda: setattr(mark, "reached", True))
        return mark

    def hold(self, lane, mark):
        if self._obeys():
            self._queue(lane, mark)

    def reached(self, mark):
        if not self._obeys():
            return True
        if self._random.random() < 0.5:
            self._run_until(lambda: mark.reached)
        return mark.reached

    def synchronize(self, lane):
        if self._obeys():
            self.counters["waits"] += bool(self._queues[lane])
            self._run_until(lambda: not self._queues[lane])

    def close(self):
        self.counters["abandoned"] += sum(map(len, self._queues.values()))
        for queue in self._queues.values():
            queue.clear()
        for held in [held for held, owner in self._pinned.items() if owner is self]:
            del self._pinned[held]

    def _execute(self, work):
        if not self.behaviour.watched:
            return work()
        # A tensor made without naming its device becomes a "meta" one, which counts as foreign.
        with torch.device("meta"), self.memory:
            return work()

    def _queue(self, lane, item):
        with self._lock:
            self._queues[lane].append(item)
            while self.behaviour.eager and self._advance():
                pass

    def _run_until(self, done):
        with self._lock:
            while not done():
                assert self._advance(), "the lanes wait for each other"

    def _advance(self):
        """Run one item, if any lane can. A mark in a queue holds that lane until it is reached."""
        for lane in self.behaviour.order or self._random.sample(list(Lane), len(Lane)):
            queue = self._queues[lane]
            if queue and (not isinstance(queue[0], Mark) or queue[0].reached):
                item = queue.popleft()
                if not isinstance(item, Mark):
                    item()
                return True
        return False

    def _obeys(self):
        frame = sys._getframe(2)
        while Path(frame.f_code.co_filename).parts[-2:] == ("gpu", "device.py") and frame.f_back:
            frame = frame.f_back
        site = f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}:{frame.f_lineno}"
        self.wait_sites.add(site)
        return site != self.behaviour.ignored_wait

    def _may_fail(self):
        self.behaviour.fallible_calls += 1
        if self.behaviour.fallible_calls in self.behaviour.failures:
            raise torch.OutOfMemoryError("virtual GPU out of memory")


class VirtualGpus:
    """An `open_accelerator` for `runtime.loading.load`. Takes the fields of `Behaviour`."""

    def __init__(self, **behaviour):
        self.behaviour = Behaviour(**behaviour)
        self.drivers = {}  # the latest for each device
        self.opened = []
        self.pinned = {}

    def __call__(self, plan, device_plan, host_arena):
        allowed_bytes = device_plan.budget_bytes - device_plan.bytes_of("overhead")
        capacity_bytes = self.behaviour.capacity_bytes.get(device_plan.name, allowed_bytes)
        driver = self.drivers[device_plan.name] = VirtualDriver(capacity_bytes, self.behaviour, self.pinned)
        self.opened.append(driver)
        return GpuDevice(plan, device_plan, host_arena, driver)

    def count(self, counter):
        return sum(driver.counters[counter] for driver in self.drivers.values())

    def reset_counters(self):
        for driver in self.drivers.values():
            driver.counters.clear()
            driver.uploads.clear()
            driver.wait_sites.clear()
