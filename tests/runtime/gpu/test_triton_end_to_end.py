"""The real Triton kernels, interpreted, behind the real device and executor on the virtual GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from runtime.gpu import kernel_check
from runtime.step import Span
from tests.support.split_models import cache_limits, logits_of, mixture
from tests.support.triton_interpreter import start_interpreter
from tests.support.virtual_gpu import VirtualGpus


def logits_and_verdict(where):
    from runtime.gpu.triton_kernels import TritonKernels

    verdicts, model = [], mixture()
    kernel_check.read_cached, kernel_check.write_cached = (
        lambda *_: None,
        lambda *call: verdicts.append(call[-1]),
    )
    limits = {"context": 8, "chunk": 4, "logit_rows": 2}
    if "0" in where:
        limits |= {"stream_from": 3, "stream_device": "cuda:0"} | cache_limits(model, 5)
    with model.load(where, VirtualGpus(kernels=TritonKernels, watched=False), **limits) as executor:
        logits = logits_of(executor, Span([5, 6, 7], 0, [1], outputs=2)) + logits_of(
            executor, Span([8], 3, [1])
        )
    return np.concatenate(logits), verdicts


@pytest.mark.split
def test_they_pass_the_check_and_give_the_cpus_logits_when_streamed_and_cached():
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as process:
        logits, verdicts = process.submit(logits_and_verdict, "0cc0c0").result()
    assert verdicts[-1]["fault"] is None
    assert len(verdicts[-1]["passed"]) > 20
    np.testing.assert_allclose(logits, logits_and_verdict("cccccc")[0], atol=0.02)
