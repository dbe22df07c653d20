"""Conversion of exceptions to errors in OpenAI's format."""

import logging

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scopeguard.errors import InputError, ModelMismatchError, TokenError, UnsupportedError
from scopeguard.server.protocol import ApiError
from scopeguard.server.request_id import current_request_id

logger = logging.getLogger("scopeguard.server")


def convert_to_api_error(error: Exception) -> ApiError:
    """Return the response for `error`. An unexpected exception is logged, and its message is not exposed."""
    match error:
        case ApiError():
            return error
        case TokenError():
            return ApiError(401, str(error), "invalid_api_key")
        case InputError():
            return ApiError(400, str(error), "invalid_request")
        case ModelMismatchError() | UnsupportedError():
            return ApiError(409, str(error), "scope_unusable")
        case RecursionError():
            return ApiError(400, "The request's JSON is nested too deeply.", "invalid_request")
        case HTTPException(status_code=404):
            return ApiError(404, "This route does not exist, or ScopeGuard cannot guard it.", "unknown_route")
        case HTTPException(status_code=503):
            return ApiError(503, error.detail, "service_unavailable")
        case HTTPException():
            return ApiError(error.status_code, error.detail, "invalid_request")
        case RequestValidationError():
            first_error = error.errors()[0]
            field_path = ascii(".".join(map(str, first_error["loc"][1:])) or "body")[1:-1]
            return ApiError(400, f"{field_path}: {first_error['msg']}.", "invalid_request")
    logger.error("Request %s failed.", current_request_id.get(), exc_info=error)
    return ApiError(500, "Internal server error.", "server_error")


class BodyLimitMiddleware:
    """Responds with 413 once a request to `app` has sent more than `max_bytes`, whatever its Content-Length."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_message() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > self._max_bytes:
                raise HTTPException(413, f"The body is larger than the limit of {self._max_bytes:,} bytes.")
            return message

        await self._app(scope, receive_message, send)
