"""Failures that no request should be able to cause, from a handler that causes them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from offload.server.exchange import LINES, Exchange, Result
from offload.server.ollama_fields import ShowFields
from offload.server.service import Job, public_plan
from probes.errors import ModelError


@pytest.mark.parametrize("error", [ModelError("/private/model.gguf was cut short"), BaseException("private")])
def test_a_failure_ends_the_stream_and_only_the_log_names_a_file(error, caplog):
    def documents():
        yield {}
        raise error

    async def exchange(threads):
        job, received, sent = Job(None), asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": b"{}"})
        service = SimpleNamespace(new_job=lambda: job, jobs={job}, threads=threads)
        respond = Exchange(service, ShowFields, lambda *_: Result(LINES, documents()))
        async with asyncio.timeout(10):
            await respond({"type": "http", "path": "/api/chat", "headers": []}, received.get, sent.put)
        return [sent.get_nowait() for _ in range(sent.qsize())][-1]["body"]

    with ThreadPoolExecutor(1) as threads:
        last = asyncio.run(exchange(threads))
    assert b"its log says more" in last and b"private" not in last
    assert ("private" in caplog.text) == isinstance(error, ModelError)


def test_the_plan_names_no_path_of_a_draft_model():
    plan = {
        "model": "/private/big",
        "draft": "/private/small",
        "reasons": [{"text": "/private/small guesses"}],
    }
    shown = public_plan(SimpleNamespace(to_json=lambda: plan), "big")
    assert shown == {"model": "big", "draft": "small", "reasons": [{"text": "small guesses"}]}
