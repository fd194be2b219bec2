"""The socket and who may use it, settled before the wait for the model."""

import errno
import os
import socket
from collections.abc import Iterable

from offload.server.guard import Access, host_name, is_loopback
from probes.errors import OffloadError, UsageError

OLLAMA_PORT = 11434


def bind(
    host: str, port: int, api_key: str | None, hosts: Iterable[str], origins: Iterable[str]
) -> tuple[socket.socket, Access]:
    """It listens at once, or another program could take the port while the model loads."""
    if api_key is not None and not (
        (api_key := api_key.strip()) and api_key.isascii() and api_key.isprintable()
    ):
        raise UsageError("--api-key must be printable ASCII, and not empty")
    try:
        found = socket.getaddrinfo(host.strip().strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"--host {host!r:.64} is not an address of this machine") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4, if the name has both
    is_local = is_loopback(str(address[0]))
    if not is_local and api_key is None:
        raise UsageError(f"--host {host} lets other machines in, so it needs --api-key (or OFFLOAD_API_KEY)")
    allowed = frozenset(origin.strip().rstrip("/").lower() for origin in origins)
    if any("://" not in origin or "*" in origin for origin in allowed):
        raise UsageError("--allow-origin takes one exact origin, such as http://localhost:3000")
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix"
        )  # on Windows it steals
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        fix = _way_out(port) if error.errno == errno.EADDRINUSE else "check --host and --port"
        raise OffloadError(f"cannot listen on {host} port {port}: {error.strerror}; {fix}") from None
    names = frozenset(host_name(name.strip().split("://")[-1].rstrip("/")) for name in (host, *hosts)) - {""}
    return listener, Access(api_key, names if is_local else None, allowed)


def _way_out(busy_port: int) -> str:
    if busy_port == OLLAMA_PORT:
        return f"it is also Ollama's port, so quit Ollama, or add --port {OLLAMA_PORT + 1} to run beside it"
    return "stop what uses it, or choose another --port"


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
