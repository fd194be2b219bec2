"""Serves until a signal comes, and then lets running answers finish."""

import asyncio
import logging
import math
import signal
import socket
import time
from types import FrameType

import uvicorn

from offload.server.app import make_app
from offload.server.guard import Access
from offload.server.listener import url_of
from offload.server.service import Service

log = logging.getLogger("offload")

_FAREWELL_SECONDS = 5  # for clients to take the error that ends a cut answer
_IDLE_CONNECTION_SECONDS = 75  # longer than clients keep theirs, or they would reuse one as it closes


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, drain_seconds: int):
        super().__init__(config)
        self._service, self._drain_seconds = service, drain_seconds
        self._deadline = math.inf  # for unfinished answers

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:  # uvicorn would drop the connections, with tracebacks
            self._deadline = 0
        else:
            self._deadline = min(self._deadline, time.monotonic() + self._drain_seconds)
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self._service.jobs):
            log.info(
                f"Stopping; unfinished requests ({count}) have {self._drain_seconds} s. Ctrl-C ends them."
            )
        closing = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([closing], timeout=0.1))[0]:
            if time.monotonic() >= self._deadline:
                self.cancel_jobs()

    def cancel_jobs(self) -> None:
        for job in self._service.jobs:
            job.cancel()


def run_server(service: Service, listener: socket.socket, access: Access, drain_seconds: int) -> None:
    config = uvicorn.Config(
        make_app(service, access),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=drain_seconds + _FAREWELL_SECONDS,
    )
    server = _Server(config, service, drain_seconds)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again at the end, which would kill
    url = url_of(listener)
    log.info(f"Serving {service.name} at {url} (Ollama clients) and {url}/v1 (OpenAI clients).")
    try:
        server.run([listener])
    finally:
        server.cancel_jobs()
        service.threads.shutdown()
