"""The backend that forwards allowed requests to an upstream server."""

import asyncio
import json
from functools import partial

import httpx
from fastapi import Request, Response

from scopeguard.server.context import BearerCredentials, ServerContext
from scopeguard.server.fields import JsonObject
from scopeguard.server.markers import escape_request
from scopeguard.server.protocol import ProxyChatRequest, ProxyResponsesRequest
from scopeguard.server.proxy.chat import ChatExchange
from scopeguard.server.proxy.exchange import Exchange
from scopeguard.server.proxy.relay import RelayResponse
from scopeguard.server.proxy.responses import ResponsesExchange
from scopeguard.server.proxy.upstream import UpstreamClient, translate_upstream_errors
from scopeguard.server.screening import Caller, ScreenedRequest, screen_request


class ProxyBackend:
    """Guards the server at `context.settings.upstream`."""

    def __init__(self, context: ServerContext) -> None:
        self.upstream = UpstreamClient(context.settings.upstream or "")
        self._context = context
        self._request_slots = asyncio.Semaphore(context.settings.max_queue + context.settings.max_batch)

    async def list_models(self, request: Request, caller: Caller) -> list[JsonObject]:
        """Forward the `request` of `caller`, and return the upstream's models."""
        upstream_request = self.upstream.build_request(request, caller.token, "models")
        async with self.upstream.open_response(upstream_request) as response:
            with translate_upstream_errors():
                return [dict(model) for model in json.loads(await response.aread())["data"]]

    async def create_chat_completion(
        self, body: ProxyChatRequest, request: Request, bearer: BearerCredentials
    ) -> Response:
        """Forward or refuse `body`, the content of `request`, under the `bearer` token."""
        return await self._forward_request(ChatExchange(body, await request.json()), request, bearer)

    async def create_response(
        self, body: ProxyResponsesRequest, request: Request, bearer: BearerCredentials
    ) -> Response:
        """Forward or refuse `body`, the content of `request`, under the `bearer` token."""
        return await self._forward_request(ResponsesExchange(body, await request.json()), request, bearer)

    async def _forward_request(self, exchange: Exchange, request: Request, bearer: BearerCredentials) -> Response:
        caller = self._context.authenticate_caller(bearer)
        exchange.request.validate_max_tokens(self._context.settings.max_tokens)
        prepare_request = partial(self._prepare_request, exchange, request, caller)
        screened, upstream_request = await self._context.gate_pool.run_task(prepare_request)
        if upstream_request is not None:
            return RelayResponse(
                self._context, exchange, screened, self.upstream, upstream_request, self._request_slots
            )
        return exchange.create_refusal_response(*await self._context.refuse_request(exchange.route_name, screened))

    def _prepare_request(
        self, exchange: Exchange, request: Request, caller: Caller
    ) -> tuple[ScreenedRequest, httpx.Request | None]:
        """Run the gate and, unless the request is blocked, build the upstream request."""
        guard = self._context.guard
        screened = screen_request(guard, caller, exchange.read_input())
        if screened.guarded.decision.blocked:
            return screened, None
        screened.guarded.require_reply_check()
        body = exchange.build_upstream_body(screened.guarded.dropped)
        if not guard.shadow:
            body = escape_request(guard, body)
        if self._context.settings.system:
            body = exchange.add_system_prompt(body, self._context.settings.system)
        return screened, self.upstream.build_request(request, caller.token, exchange.path, body)
