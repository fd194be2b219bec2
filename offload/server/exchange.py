"""Runs a request's handler on a thread, and relays its result while watching for a disconnect."""

import asyncio
import json
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Generic, NamedTuple

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from offload.server.bodies import Body, parse_body, read_body
from offload.server.errors import ApiError
from offload.server.service import Job, Service
from probes.errors import ContextError, OffloadError, UsageError

log = logging.getLogger("offload")

Document = dict[str, Any]
PING_SECONDS = 15  # clients give up on a stream that is silent for long, as during a long prompt


class Framing(NamedTuple):
    media_type: bytes
    document: bytes  # with %b for its JSON
    end: bytes = b""
    ping: bytes = b""


EVENTS = Framing(b"text/event-stream", b"data: %b\n\n", b"data: [DONE]\n\n", b": working\n\n")
LINES = Framing(b"application/x-ndjson", b"%b\n")
WHOLE = Framing(b"application/json", b"%b")


class Result(NamedTuple):
    """A handler checks its request before it returns. The work is done as `documents` is read."""

    framing: Framing
    documents: Iterator[Document]


class Exchange(Response, Generic[Body]):
    def __init__(self, service: Service, kind: type[Body], handler: Callable[[Service, Job, Body], Result]):
        super().__init__()
        self._service, self._kind, self._handler = service, kind, handler
        self._events: asyncio.Queue[Framing | bytes | ApiError | None] = asyncio.Queue()  # None is the end
        self._loop = asyncio.get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        job = service.new_job()
        try:
            data = await read_body(Request(scope, receive))
            service.threads.submit(self._work, job, data)
            watcher = asyncio.create_task(self._watch(receive, job))
            try:
                await self._relay(scope["path"], send)
            finally:
                watcher.cancel()
        finally:
            job.cancel()
            service.jobs.remove(job)

    async def _watch(self, receive: Receive, job: Job) -> None:
        await receive()  # after the body, the only message is the disconnect
        job.cancel()
        self._events.put_nowait(ApiError(499, "the client has gone"))

    async def _relay(self, path: str, send: Send) -> None:
        framing = await self._events.get()
        if isinstance(framing, ApiError):
            raise framing
        assert isinstance(framing, Framing)
        headers = [(b"content-type", framing.media_type), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while isinstance(event := await self._next_event(framing), bytes):
            await send({"type": "http.response.body", "body": event, "more_body": True})
        end = framing.document % _encode(event.body(path)) if isinstance(event, ApiError) else framing.end
        await send({"type": "http.response.body", "body": end})

    async def _next_event(self, framing: Framing) -> object:
        with suppress(TimeoutError):
            async with asyncio.timeout(PING_SECONDS):
                return await self._events.get()
        return framing.ping

    def _work(self, job: Job, data: bytes) -> None:
        is_checked = False
        try:
            framing, documents = self._handler(self._service, job, parse_body(data, self._kind))
            is_checked = True
            if framing is WHOLE:  # the status is not known until the end
                documents = iter(list(_unless_cancelled(documents, job)))
            self._post(framing)
            for document in _unless_cancelled(documents, job):
                self._post(framing.document % _encode(document))
            ending = None
        except BaseException as error:  # such as a library's Rust panic; the client must get an end
            ending = _api_error(error, is_checked)
        for answer in job.answers:
            self._service.metrics.count_answer(answer.usage)
        self._post(ending)

    def _post(self, event: Framing | bytes | ApiError | None) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


def _unless_cancelled(documents: Iterator[Document], job: Job) -> Iterator[Document]:
    for document in documents:
        job.check()
        yield document


def _api_error(error: BaseException, is_checked: bool) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, UsageError if is_checked else OffloadError):
        return ApiError(400, str(error))
    if isinstance(error, OffloadError):  # of the model or the machine; it may name a file
        log.error(f"a request failed: {error}")
    else:  # not the error's message, which may quote a prompt
        where = "".join(traceback.format_tb(error.__traceback__))
        log.error(f"a request failed with {type(error).__name__}:\n{where}")
    return ApiError(500, "the server failed on this request; its log says more")


def _encode(document: Document) -> bytes:
    """In ASCII: some clients also split lines at U+2028 and U+0085."""
    return json.dumps(document, separators=(",", ":")).encode()
