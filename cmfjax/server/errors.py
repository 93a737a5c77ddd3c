"""Faults as OpenAI's error responses."""

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from cmfjax._io.files import Json
from cmfjax.errors import CmfjaxError
from cmfjax.server.dispatcher import BusyError

_CLIENT_LEFT = 499


def error_of(error: Exception) -> tuple[int, Json]:
    status, message, parameter = 500, "the request failed; see the server's log", None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ValidationError):
        first = error.errors()[0]
        parameter = str(first["loc"][0]) if first["loc"] else None
        cause = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        status, message = 400, f"{parameter or 'the body'}: {cause}"
    elif isinstance(error, CmfjaxError):
        status, message = 429 if isinstance(error, BusyError) else 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, message = _CLIENT_LEFT, "the client left"
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": parameter, "code": None}}
