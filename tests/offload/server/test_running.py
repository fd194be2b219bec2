import asyncio
import json
import random
import signal
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from rich.console import Console

from offload.server.dashboard import draw
from runtime.scheduler import RequestStatus, Status
from tests.support.servers import serving, wait_for

ENDLESS = {"prompt": "secret words", "max_tokens": 10**6, "ignore_eos": True, "stream": True}


def stream(server, stack, **changes):
    response = stack.enter_context(server.http.stream("POST", "/v1/completions", json=ENDLESS | changes))
    return response.iter_lines()


def test_key_queue_disconnect_and_shutdown(tiny_folder):
    arguments = ["--context=128k", "--parallel=2", "--queue=1", "--threads=1", "--drain-seconds=3"]
    arguments += ["--allow-origin=http://app.example", "--allow-host=https://Proxy.example:8443/"]
    with serving(tiny_folder, *arguments, key="sesame") as server, ExitStack() as stack:
        wrong, page = (
            {"Authorization": "Bearer other"},
            {"Origin": "http://app.example", "Host": "proxy.example"},
        )
        statuses = [
            server.http.get(path, headers=wrong).status_code for path in ("/health", "/metrics", "/api/ps")
        ]
        assert statuses == [200, 401, 401]
        asked = server.http.options(
            "/api/chat", headers=page | wrong | {"Access-Control-Request-Method": "POST"}
        )
        for response in (asked, server.http.get("/api/tags", headers=page)):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (
                200,
                page["Origin"],
            )

        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=ENDLESS | {"stream": False}, timeout=0.2)
        server.wait_until_idle()
        with ExitStack() as leaving:
            for _ in range(3):
                stream(server, leaving)
            wait_for(lambda: server.metric("offload_requests_waiting") == 1)
            refused = server.http.post("/v1/completions", json=ENDLESS)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
        server.wait_until_idle()

        endless, short = stream(server, stack), stream(server, stack, max_tokens=100)
        server.process.send_signal(signal.SIGTERM)
        assert [line for line in short if line][-1] == "data: [DONE]"
        assert "shutting down" in [line for line in endless if line][-1]
        assert server.process.wait(20) == 0
        assert "secret" not in server.log and "sesame" not in server.log


VALID = {
    "/v1/completions": {
        "prompt": "Hello world " * 9,
        "max_tokens": 3,
        "logprobs": 1,
        "echo": True,
        "stop": ["a"],
    },
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "max_tokens": 3,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    },
    "/api/chat": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": {"b": 1}}}]},
            {"role": "tool", "content": "1"},
        ],
        "options": {"num_predict": 3, "top_k": 9, "seed": 1, "repeat_penalty": 1.1},
    },
    "/api/generate": {"prompt": "Hello", "context": [4, 5], "options": {"num_predict": 3, "temperature": 1}},
}
JUNK = [None, True, -1, 0, 1.5, 10**30, "", "x", "\x00", [], [[]], [None], {}, {"type": {}}]


def damaged(value, dice):
    if not isinstance(value, dict | list) or not value or dice.random() < 0.15:
        return dice.choice(JUNK)
    key, copy = dice.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    copy[key] = damaged(value[key], dice)
    return copy


async def soak(url, seed, count):
    dice, outcomes = random.Random(seed), Counter()

    async def user():
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False) as client:
            for _ in range(count // 10):
                path, kind = (
                    dice.choice(list(VALID)),
                    dice.choice(["valid", "damaged", "damaged", "cut", "left"]),
                )
                body = VALID[path] | {"stream": dice.random() < 0.5}
                if kind == "left":
                    with suppress(TimeoutError):
                        async with asyncio.timeout(dice.uniform(0.002, 0.03)):
                            await client.post("/v1/completions", json=ENDLESS | {"stream": body["stream"]})
                    continue
                text = json.dumps(damaged(body, dice) if kind == "damaged" else body)
                response = await client.post(
                    path, content=text[: dice.randrange(len(text)) if kind == "cut" else None]
                )
                outcomes[kind, response.status_code, '{"error":' in response.text] += 1

    await asyncio.gather(*(user() for _ in range(10)))
    return outcomes


def test_two_thousand_mixed_requests_leave_nothing_behind(server):
    process = psutil.Process(server.process.pid)
    outcomes = asyncio.run(soak(server.url, 0, 600))
    server.wait_until_idle()
    warm_bytes, files = process.memory_info().rss, process.num_fds()
    outcomes += asyncio.run(soak(server.url, 1, 1400))
    server.wait_until_idle()
    expected = {("valid", 200, False), ("damaged", 200, False), ("damaged", 400, True), ("cut", 400, True)}
    assert outcomes.keys() == expected
    assert process.memory_info().rss < warm_bytes + (6 << 20)
    wait_for(lambda: process.num_fds() <= files)
    whole_pool = server.openai.completions.create(model="tiny", prompt=[5] * 256, max_tokens=1)
    assert whole_pool.usage.prompt_tokens == 256
    assert "Hello" not in server.log and "failed" not in server.log


def test_the_dashboard_counts_requests_and_keeps_a_name_as_text():
    requests = (RequestStatus("prefill", 4000, 0, 1000), *[RequestStatus("waiting", 9, 0, 0)] * 20)
    console = Console(width=80, markup=False)
    with console.capture() as captured:
        console.print(draw("[red]\x1b[2J", Status(requests, 256, 32, 9, 1)))
    for words in (r"[red]\x1b[2J: 1 running, 20 waiting", "1,024 of 8,192 tokens", "25%", "and 5 more"):
        assert words in captured.get()
