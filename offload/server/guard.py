"""Who may ask. A web page can reach a loopback port, directly or by pointing its own name at it."""

import ipaddress
import secrets
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from offload.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: frozenset[str] | None = frozenset()  # beside loopback, in lower case; None is any, behind a key
    origins: frozenset[str] = frozenset()

    def refusal(self, method: str, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if self.hosts is not None and not (is_loopback(name := host_name(host)) or name in self.hosts):
            return ApiError(403, "this Host header is not allowed; start the server with --allow-host NAME")
        if origin is not None and origin.lower() not in {f"http://{host.lower()}", *self.origins}:
            return ApiError(403, "this origin is not allowed; start the server with --allow-origin ORIGIN")
        if self.api_key is None or path == "/health" or method == "OPTIONS":  # a preflight carries no key
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode(), self.api_key.encode()):
            return None
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        return ApiError(401, message, code="invalid_api_key")


class Guard:
    def __init__(self, app: ASGIApp, access: Access):
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._access.refusal(scope["method"], scope["path"], Headers(scope=scope))
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)


def is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost"


def host_name(header: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(f"//{header}")
        if parts.netloc == header and parts.username is None:
            return parts.hostname or ""
    return ""
