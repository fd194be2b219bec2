"""Why a request is refused, in the shape that each API's clients expect."""

from typing import Any

from fastapi.responses import JSONResponse

RETRY_SECONDS = 5
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": str(RETRY_SECONDS)}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None):
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/api/"):
            return {"error": str(self)}
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

    def response(self, path: str) -> JSONResponse:
        return JSONResponse(self.body(path), self.status, _HEADERS.get(self.status))
