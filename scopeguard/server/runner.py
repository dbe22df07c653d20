"""Runs the app on uvicorn, with a shutdown that no client can delay indefinitely."""

import asyncio
import socket
from contextlib import suppress

import uvicorn
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SHUTDOWN_TIMEOUT_SECONDS = 25  # below the 30 seconds that Kubernetes allows before SIGKILL


def run_server(app: ASGIApp, *, host: str, port: int) -> None:
    """Serve `app` on `host` and `port` until SIGTERM or SIGINT."""
    middleware = _UploadShutdownMiddleware(app)
    config = uvicorn.Config(
        middleware,
        host=host,
        port=port,
        access_log=False,  # it would record a token that a client put in a URL
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    with suppress(KeyboardInterrupt):
        _Server(config, middleware.shutdown_event).run()


class _Server(uvicorn.Server):
    """A uvicorn server that sets `shutdown_event` when its shutdown begins."""

    def __init__(self, config: uvicorn.Config, shutdown_event: asyncio.Event) -> None:
        super().__init__(config)
        self._shutdown_event = shutdown_event

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._shutdown_event.set()
        await super().shutdown(sockets)


class _UploadShutdownMiddleware:
    """Responds with 503 to each request whose body is incomplete once `shutdown_event` is set."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.shutdown_event = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        expects_body = scope["type"] == "http"

        async def receive_message() -> Message:
            nonlocal expects_body
            if not expects_body:
                return await receive()
            message = await self._receive_before_shutdown(receive)
            expects_body = message.get("more_body", False)
            return message

        await self._app(scope, receive_message, send)

    async def _receive_before_shutdown(self, receive: Receive) -> Message:
        receive_task = asyncio.ensure_future(receive())
        shutdown_task = asyncio.create_task(self.shutdown_event.wait())
        try:
            await asyncio.wait([receive_task, shutdown_task], return_when=asyncio.FIRST_COMPLETED)
            if not receive_task.done():
                raise HTTPException(503, "The server is shutting down. Send the request again.")
            return receive_task.result()
        finally:
            receive_task.cancel()
            shutdown_task.cancel()
