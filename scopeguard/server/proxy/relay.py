"""The response that relays an upstream server's reply through the reply check."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx
from fastapi import Response
from starlette.types import Receive, Scope, Send

from scopeguard.decision import Decision
from scopeguard.server.context import ServerContext
from scopeguard.server.errors import convert_to_api_error
from scopeguard.server.protocol import STREAM_HEADERS, ApiError, create_json_response
from scopeguard.server.proxy.events import Event, parse_events
from scopeguard.server.proxy.exchange import Exchange
from scopeguard.server.proxy.stream_checker import StreamChecker
from scopeguard.server.proxy.upstream import UpstreamClient, select_response_headers, translate_upstream_errors
from scopeguard.server.reply_text import check_texts, select_strictest
from scopeguard.server.screening import ScreenedRequest, create_refusal

DRAIN_TIMEOUT_SECONDS = 0.5  # a connection is reused only if its response was read to the end


class RelayResponse(Response):
    """Sends `upstream_request` to `upstream`, and answers `exchange` with the checked reply.

    Nothing is sent before the upstream's status is known, so its error keeps that status in a stream too. One of
    `request_slots` is held until the reply ends. The decision on `screened` is recorded however the reply ends.
    """

    def __init__(
        self,
        context: ServerContext,
        exchange: Exchange,
        screened: ScreenedRequest,
        upstream: UpstreamClient,
        upstream_request: httpx.Request,
        request_slots: asyncio.Semaphore,
    ) -> None:
        super().__init__()
        self._context = context
        self._exchange = exchange
        self._screened = screened
        self._upstream = upstream
        self._upstream_request = upstream_request
        self._request_slots = request_slots
        self._decision = screened.guarded.decision
        self._is_recorded = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.create_task(self._relay_reply(send))
        self._context.track_reply(task, receive)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            return
        response = task.result()
        if response is None:
            await send({"type": "http.response.body", "body": b""})
        else:
            await response(scope, receive, send)

    async def _relay_reply(self, send: Send) -> Response | None:
        """Return the response, or None after sending it as a stream whose last, empty message is still due."""
        if self._request_slots.locked():
            raise ApiError(429, "The queue is full. Try again shortly.", "queue_full")
        try:
            async with self._request_slots, self._upstream.open_response(self._upstream_request) as upstream_response:
                if not self._exchange.request.stream:
                    return await self._check_whole_reply(upstream_response)
                await self._stream_reply(upstream_response, send)
                return None
        finally:
            self._record_decision()

    async def _check_whole_reply(self, upstream_response: httpx.Response) -> Response:
        guarded = self._screened.guarded
        with translate_upstream_errors():
            reply = json.loads(await upstream_response.aread())
            texts_by_choice = self._exchange.read_reply(reply)

        def check_choices() -> list[Decision]:
            return [check_texts(guarded, texts) for texts in texts_by_choice]

        decisions = await self._context.gate_pool.run_admitted_task(check_choices)
        self._decision = select_strictest([guarded.decision, *decisions])
        blocked_choices = {index for index, decision in enumerate(decisions) if decision.blocked}
        refusal = await create_refusal(guarded.refusal_writer, self._decision)
        body = self._exchange.build_reply(reply, blocked_choices, refusal)
        body["scopeguard"] = self._screened.build_decision_field(self._decision)
        return create_json_response(body, upstream_response.status_code, select_response_headers(upstream_response))

    async def _stream_reply(self, upstream_response: httpx.Response, send: Send) -> None:
        if not upstream_response.headers.get("content-type", "").startswith("text/event-stream"):
            raise ApiError(502, "The upstream server did not return an event stream.", "upstream_error")
        headers = select_response_headers(upstream_response) | STREAM_HEADERS
        raw_headers = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        chunks = upstream_response.aiter_bytes()
        try:
            final_events = await self._relay_events(parse_events(chunks), send)
        except Exception as error:
            api_error = convert_to_api_error(error)
            self._context.metrics.errors.labels(api_error.status).inc()
            await upstream_response.aclose()
            final_events = self._exchange.format_error_event(api_error.build_body())
        if self._decision.blocked:
            await upstream_response.aclose()
        self._record_decision()
        await _send_text(send, final_events)
        if not upstream_response.is_closed:
            with suppress(TimeoutError, httpx.HTTPError):
                await asyncio.wait_for(anext(chunks, None), DRAIN_TIMEOUT_SECONDS)

    async def _relay_events(self, events: AsyncIterator[Event], send: Send) -> str:
        """Send `events` as they pass, and return the unsent ones that end the stream."""
        checker = StreamChecker(self._screened.guarded, self._context.gate_pool)
        while True:
            with translate_upstream_errors():
                event = await anext(events, None)
                if event is None and not self._exchange.is_stream_complete():
                    raise ApiError(502, "The upstream server's stream ended before its reply.", "upstream_error")
                event = event or Event(None)
                content = self._exchange.read_event(event)
            await checker.add_event(event, content)
            self._decision = checker.decision
            if self._decision.blocked:
                decision_field = self._screened.build_decision_field(self._decision)
                refusal = await create_refusal(self._screened.guarded.refusal_writer, self._decision)
                return self._exchange.format_refusal_events(refusal, decision_field)
            released_events = self._format_released_events(checker)
            if content.is_final:
                return released_events
            if released_events:
                await _send_text(send, released_events)

    def _format_released_events(self, checker: StreamChecker) -> str:
        formatted_events = []
        for held_event in checker.release_events():
            decision_field = None
            if held_event.content.flushed_choices or held_event.content.is_final:
                decision_field = self._screened.build_decision_field(self._decision)
            formatted_events.append(self._exchange.format_event(held_event.event, decision_field))
        return "".join(formatted_events)

    def _record_decision(self) -> None:
        if not self._is_recorded:
            self._is_recorded = True
            self._context.metrics.reply_tokens.inc(self._exchange.reply_token_count)
            self._context.decision_logger.log_screened_request(
                self._exchange.route_name, self._screened, self._decision
            )
            self._context.guard.record_decision(self._decision)


async def _send_text(send: Send, text: str) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
