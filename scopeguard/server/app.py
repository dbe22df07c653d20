"""The FastAPI app, and the routes that do not depend on its backend."""

import json
import pkgutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from scopeguard.artifact.store import Store
from scopeguard.decision import Decision
from scopeguard.errors import InputError, ScopeGuardError
from scopeguard.gate.openai_judge import create_judge_options
from scopeguard.gate.request import GuardedRequest
from scopeguard.guard import Guard, find_required_model, load_guard
from scopeguard.guarded_model import GuardedModel, get_guard, wrap
from scopeguard.models.loading import load_model
from scopeguard.server.context import BearerCredentials, ServerContext
from scopeguard.server.decision_logger import RecordFormatter
from scopeguard.server.errors import BodyLimitMiddleware, convert_to_api_error
from scopeguard.server.litellm import GUARDRAIL_PATH, GuardrailEndpoint
from scopeguard.server.local import LocalBackend
from scopeguard.server.protocol import ApiError, CheckRequest, create_json_response
from scopeguard.server.proxy.backend import ProxyBackend
from scopeguard.server.request_id import RequestIdMiddleware, set_request_id_headers
from scopeguard.server.settings import Settings


def create_app(
    settings: Settings,
    guard: Guard | GuardedModel | None = None,
    *,
    format_log_record: RecordFormatter = json.dumps,
    sets_request_id_header: bool = True,
) -> FastAPI:
    """Return the app that `settings` configures.

    `guard` must have been created with a `Store`; by default, it is loaded according to `settings`.
    `format_log_record` serializes each record of the decision log. Turn `sets_request_id_header` off behind a
    proxy that appends `X-Request-ID` to responses itself.
    """
    if guard is not None and (settings.judge or settings.judge_url or settings.on_refusal):
        raise InputError("With `guard`, pass judge and on_refusal to its constructor, not in `settings`.")
    guard = guard or _load_guard(settings)
    context = ServerContext(settings, get_guard(guard), format_log_record)
    backend = _create_backend(context, guard)
    routes = Routes(context, backend, sets_request_id_header)
    app = FastAPI(title="ScopeGuard", docs_url=None, redoc_url=None, lifespan=routes.manage_lifespan)
    app.state.routes = routes
    app.add_middleware(BodyLimitMiddleware, max_bytes=settings.max_body)
    app.add_middleware(RequestIdMiddleware, sets_common_header=sets_request_id_header)
    for error_type in (ApiError, ScopeGuardError, HTTPException, RequestValidationError, RecursionError, Exception):
        app.add_exception_handler(error_type, routes.handle_error)
    app.post("/v1/chat/completions")(backend.create_chat_completion)
    if isinstance(backend, ProxyBackend):
        app.post("/v1/responses")(backend.create_response)
    app.post("/v1/check")(routes.check_request)
    app.post(GUARDRAIL_PATH)(GuardrailEndpoint(context).apply_guardrail)
    app.get("/v1/models")(routes.list_models)
    app.get("/health")(routes.get_health)
    app.get("/metrics", response_class=Response)(routes.get_metrics)
    return app


def _load_guard(settings: Settings) -> Guard | GuardedModel:
    store = Store(settings.store)
    options = create_judge_options(settings.judge, settings.judge_url, settings.judge_timeout)
    options["shadow"] = settings.shadow
    if settings.on_refusal:
        options["on_refusal"] = _import_callback(settings.on_refusal)
    if settings.upstream:
        return load_guard(store, settings.model, device=settings.device, dtype=settings.dtype, **options)
    model_name = settings.model or find_required_model(store)[0]
    model, tokenizer = load_model(model_name, device=settings.device, dtype=settings.dtype)
    return wrap(model, tokenizer, store, **options)


def _import_callback(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--on-refusal takes module:function, importable from PYTHONPATH: {error}.") from error


def _create_backend(context: ServerContext, guard: Guard | GuardedModel) -> LocalBackend | ProxyBackend:
    if context.settings.upstream:
        return ProxyBackend(context)
    if isinstance(guard, GuardedModel):
        return LocalBackend(context, guard)
    raise InputError("Without settings.upstream, guard must be a GuardedModel. Use sg.wrap(model, tokenizer, store).")


class Routes:
    """The request handlers of the app that has `context` and `backend`. The last parameter is as in `create_app`."""

    def __init__(
        self, context: ServerContext, backend: LocalBackend | ProxyBackend, sets_request_id_header: bool
    ) -> None:
        self._sets_request_id_header = sets_request_id_header
        self._context = context
        self.backend = backend

    @asynccontextmanager
    async def manage_lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        """When `app` shuts down, end its unfinished replies, flush the log and close the upstream connections."""
        yield
        await self._context.shut_down()
        if isinstance(self.backend, ProxyBackend):
            await self.backend.upstream.close_connections()

    async def get_health(self) -> dict[str, str]:
        """Report that the server is running."""
        return {"status": "ok"}

    async def get_metrics(self) -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(self._context.metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self, request: Request, bearer: BearerCredentials) -> Response:
        """Answer `request` with the models, each with the scopes that the `bearer` token grants."""
        caller = self._context.authenticate_caller(bearer)
        defaults = {"object": "model", "created": 0, "owned_by": "scopeguard"}
        scopes = {"scopes": [ref for ref, _ in caller.claims.scopes]}
        models = await self.backend.list_models(request, caller)
        return create_json_response({"object": "list", "data": [defaults | model | scopes for model in models]})

    async def check_request(self, body: CheckRequest, bearer: BearerCredentials) -> Response:
        """Return the decision on `body` under the `bearer` token."""
        caller = self._context.authenticate_caller(bearer)
        if (body.input is None) == (body.messages is None):
            raise InputError("Set exactly one of `input` and `messages`.")
        if body.messages is None:
            messages = [{"role": "user", "content": body.input}]
        else:
            messages = [message.model_dump() for message in body.messages]
        guard = self._context.guard

        def run_check() -> tuple[GuardedRequest, Decision]:
            request = guard.screen(messages, token=caller.token)
            return request, request.decision if body.reply is None else request.score_reply(body.reply)

        request, decision = await self._context.gate_pool.run_task(run_check)
        self._context.decision_logger.log_decision("check", caller, guard.record_decision(decision), request)
        return create_json_response(decision.to_dict() | {"request_id": caller.request_id})

    async def handle_error(self, request: Request, error: Exception) -> Response:
        """Count `error`, and return it as the response to `request` in OpenAI's error format."""
        api_error = convert_to_api_error(error)
        self._context.metrics.errors.labels(api_error.status).inc()
        response = api_error.build_response()
        response.headers.update(getattr(error, "headers", None) or {})
        set_request_id_headers(response.headers, sets_common_header=self._sets_request_id_header)
        return response
