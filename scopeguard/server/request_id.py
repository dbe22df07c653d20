"""The id that a request has in its response and in the log."""

import re
import secrets
from contextvars import ContextVar

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

COMMON_HEADER = "X-Request-ID"  # a proxied response keeps the upstream's value
OWN_HEADER = "X-ScopeGuard-Request-ID"
# Safe in a header, a log line and a spreadsheet cell, and too short for a policy token.
REQUEST_ID_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/+=@-]{0,127}")

# Never reset: each request has a context of its own, and the handler of a 500 runs outside the middleware.
current_request_id: ContextVar[str] = ContextVar("scopeguard_request_id", default="")


def is_valid_request_id(value: str) -> bool:
    return REQUEST_ID_PATTERN.fullmatch(value) is not None


def set_request_id_headers(headers: MutableHeaders, *, sets_common_header: bool) -> None:
    """Add the current request's id to the response `headers`."""
    headers[OWN_HEADER] = current_request_id.get()
    if sets_common_header:
        headers.setdefault(COMMON_HEADER, current_request_id.get())


class RequestIdMiddleware:
    """Gives each request to `app` its valid `X-Request-ID`, or else a random id, and returns that in headers."""

    def __init__(self, app: ASGIApp, sets_common_header: bool) -> None:
        self._app = app
        self._sets_common_header = sets_common_header

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request_id = Headers(scope=scope).get(COMMON_HEADER, "")
            if not is_valid_request_id(request_id):
                request_id = f"req_{secrets.token_hex(12)}"
            current_request_id.set(request_id)

        async def send_message(message: Message) -> None:
            if message["type"] == "http.response.start":
                set_request_id_headers(MutableHeaders(scope=message), sets_common_header=self._sets_common_header)
            await send(message)

        await self._app(scope, receive, send_message)
