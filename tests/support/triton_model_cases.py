"""Whole models on the Triton kernels, for a process that interprets them or has a card."""

from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import torch

from placement.memory import allocate
from placement.plan import CPU, Limits
from runtime.executor import Executor
from runtime.files import open_checkpoint
from runtime.gpu import kernel_check
from runtime.gpu.triton_kernels import TritonKernels
from runtime.loading import load
from runtime.step import Span
from tests.support.split_models import MECHANISMS, cache_limits, converse, dense, logits_of, mixture
from tests.support.triton_cases import BFLOAT16, assert_close
from tests.support.virtual_gpu import VirtualGpus


@contextmanager
def _only_triton():
    """In the place of the reference too, so that nothing can fall back to it, and without the trial."""
    with mock.patch("runtime.gpu.device.TorchKernels", TritonKernels), mock.patch.object(Executor, "prepare"):
        yield VirtualGpus(kernels=None, watched=False)


@contextmanager
def _checked():
    verdicts = []
    fresh = {"read_cached": lambda *_: None, "write_cached": lambda *call: verdicts.append(call[-1])}
    with mock.patch.multiple(kernel_check, **fresh):
        yield VirtualGpus(kernels=TritonKernels, watched=False), verdicts


def conversation(device):
    """Ragged steps through the executor, against the same with the torch kernels."""
    model = dense(1, weight_type="Q8_0")
    with model.load("0000", VirtualGpus(kernels=None, watched=False)) as executor:
        expected = torch.from_numpy(converse(executor))
    with _only_triton() as gpus, model.load("0000", gpus if device == "cpu" else None) as executor:
        actual = torch.from_numpy(converse(executor))
    assert not torch.equal(actual, expected)
    assert_close(actual, expected, 2 * BFLOAT16)


def last_logits(path, ids):
    """Of the last three tokens of a prefill, and of one decode step."""
    checkpoint, limits = open_checkpoint(path), Limits(context=32, chunk=32, logit_rows=4)
    placement = dict.fromkeys(checkpoint.spec.parts, "cuda:0")
    plan = allocate(checkpoint.spec, limits, placement, {CPU: 1 << 40, "cuda:0": 1 << 40})
    with _only_triton() as gpus, closing(load(checkpoint, plan, gpus)) as executor:
        spans = Span(ids[:-1], 0, [0], outputs=3), Span(ids[-1:], len(ids) - 1, [0])
        return np.concatenate([rows for span in spans for rows in logits_of(executor, span)])


def logits_and_verdicts(where):
    model, limits = mixture(1), {"context": 8, "chunk": 4, "logit_rows": 2}
    if "0" in where:
        limits |= {"stream_from": 3, "stream_device": "cuda:0"} | cache_limits(model, 5)
    with _checked() as (gpus, verdicts), model.load(where, gpus, **limits) as executor:
        spans = Span([5, 6, 7], 0, [1], outputs=2), Span([8], 3, [1])
        return np.concatenate([rows for span in spans for rows in logits_of(executor, span)]), verdicts


def verdict_on(name):
    with _checked() as (gpus, verdicts), MECHANISMS[name]().load("0" * 8, gpus):
        return verdicts[-1]
