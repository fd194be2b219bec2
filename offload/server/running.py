"""Serves until a signal comes, and then lets running answers finish."""

import asyncio
import logging
import signal
import socket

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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self._service.jobs):
            log.info(
                f"Stopping; unfinished requests ({count}) have {self._drain_seconds} s. Ctrl-C ends them."
            )
        asyncio.get_running_loop().call_later(self._drain_seconds, self.cancel_jobs)
        await super().shutdown(sockets)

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
    listener.listen()
    url = url_of(listener)
    log.info(f"Serving {service.name} at {url} (Ollama clients) and {url}/v1 (OpenAI clients).")
    try:
        server.run([listener])
    finally:
        server.cancel_jobs()
        service.threads.shutdown()
