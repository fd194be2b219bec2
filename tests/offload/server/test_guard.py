import json

import pytest
from starlette.datastructures import Headers

from offload.cli import exit_status
from offload.server.bodies import MOST_BODY_BYTES
from offload.server.guard import Access
from offload.server.listener import bind


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
    ],
)
def test_hosts_and_origins(server, headers, status):
    response = server.http.get("/v1/models", headers=headers)
    assert response.status_code == status and "access-control-allow-origin" not in response.headers


def test_behind_a_key_any_host_may_ask_but_no_other_origin():
    access, headers = Access("key", hosts=None), {"host": "box.example", "authorization": "bearer key"}
    assert access.refusal("GET", "/plan", Headers(headers)) is None
    assert access.refusal("GET", "/plan", Headers(headers | {"origin": "http://other.example"})).status == 403


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--api-key", " "], "not empty"),
        (["--allow-origin", "*"], "exact origin"),
        (["--dashboard"], "needs a terminal"),
    ],
)
def test_unsafe_or_useless_arguments_are_refused_before_anything_is_bound(
    capsys, monkeypatch, arguments, cause
):
    monkeypatch.delenv("OFFLOAD_API_KEY", raising=False)
    monkeypatch.setattr("socket.socket.bind", lambda *_: pytest.fail("bound"))
    assert exit_status(["serve", "missing.gguf", "--port=0", *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("is_ollama_s", [False, True])
def test_a_busy_port_is_reported_before_the_model_is_read(capsys, monkeypatch, is_ollama_s):
    with bind("127.0.0.1", 0, None, (), ())[0] as taken:  # as by a server that is still loading
        port = taken.getsockname()[1]
        if is_ollama_s:
            monkeypatch.setattr("offload.server.listener.OLLAMA_PORT", port)
        assert exit_status(["serve", "missing.gguf", f"--port={port}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert (f"quit Ollama, or add --port {port + 1}" if is_ollama_s else "choose another --port") in line


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', 400, "not valid JSON"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "not valid JSON"),
        (b'{"prompt": "a", "top_p": 1e999}', 400, "top_p"),
        (b"[]", 400, "JSON object"),
        (b'{"metadata":' + b"[" * 70 + b"]" * 70 + b"}", 400, "more than 64 levels"),
        (b"[" * 100_000, 400, "recursion limit"),
        (b" " * (MOST_BODY_BYTES + 1), 413, "8 MiB"),
        ([b" " * (1 << 20)] * 9, 413, "8 MiB"),
        (json.dumps({"prompt": "a " * 500_000}), 400, "the context holds 256"),
        (b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1}', 200, "text_completion"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bodies(server, content, status, cause):
    response = server.http.post("/v1/completions", content=content)
    assert response.status_code == status and cause in response.text
