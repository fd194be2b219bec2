"""A real `offload serve` process on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import ollama
import openai
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process, log_path, key):
        self.process, self._log_path = process, log_path
        wait_for(lambda: process.poll() is not None or "Serving" in self.log, seconds=300)
        assert process.poll() is None, self.log
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.log)[0]
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=direct)
        self.ollama = ollama.Client(self.url, headers=headers, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [sample.value for family in families for sample in family.samples if sample.name == name]
        return value

    def wait_until_idle(self):
        gauges = ("offload_requests_running", "offload_requests_waiting", "offload_kv_pages_held")
        wait_for(lambda: not any(map(self.metric, gauges)))


@contextmanager
def serving(model, *arguments, key=None):
    command = [sys.executable, "-m", "offload", "serve", str(model), "--port=0", *arguments]
    environment = os.environ | {"OFFLOAD_API_KEY": key or ""}
    with tempfile.TemporaryDirectory() as folder, (log_path := Path(folder) / "log").open("w") as log:
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
            try:
                server = Server(process, log_path, key or "none")
                with server.http, server.openai, server.ollama:
                    yield server
            finally:
                process.kill()
        assert "Traceback" not in log_path.read_text()


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
