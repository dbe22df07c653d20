"""The state that the routes of one app share."""

import asyncio
import socket
from typing import Annotated, Any

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.types import Receive

from scopeguard.errors import InputError, TokenError
from scopeguard.guard import Guard
from scopeguard.server.candidate_runner import CandidateRunner
from scopeguard.server.decision_logger import DecisionLogger, RecordFormatter
from scopeguard.server.gate_pool import GatePool
from scopeguard.server.metrics import Metrics
from scopeguard.server.request_id import current_request_id
from scopeguard.server.screening import Caller, ScreenedRequest, create_refusal
from scopeguard.server.settings import Settings

BearerCredentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class ServerContext:
    """The `settings`, the `guard` and the services around it. `format_log_record` is as in `create_app`."""

    def __init__(self, settings: Settings, guard: Guard, format_log_record: RecordFormatter) -> None:
        if guard.verifier is None:
            raise InputError("guard has a fixed scope. A server requires one that was created with a Store.")
        self.settings = settings
        self.guard = guard
        self.gate_pool = GatePool()
        self.metrics = Metrics(settings.replica or socket.gethostname())
        candidate_runner = None
        if settings.candidates:
            candidate = guard.load_candidate([guard.verifier.store.get(ref) for ref in settings.candidates])
            candidate_runner = CandidateRunner(candidate, self.metrics, log_prompts=settings.log_prompts)
        self.decision_logger = DecisionLogger(settings, self.metrics, format_log_record, candidate_runner)
        self._verifier = guard.verifier
        self._pending_replies: set[asyncio.Future[Any]] = set()

    def authenticate_caller(self, bearer: HTTPAuthorizationCredentials | None, api_key: str | None = None) -> Caller:
        """Verify the policy token in `bearer`, else in `api_key`, and return its holder."""
        token = bearer.credentials if bearer else api_key
        if token is None:
            raise TokenError("Send a policy token as the API key.")
        claims = self._verifier.verify(token)
        is_trusted = self.settings.trust_system or claims.trust_system
        return Caller(token, claims, is_trusted, current_request_id.get())

    async def refuse_request(self, route: str, screened: ScreenedRequest) -> tuple[str, dict[str, Any]]:
        """Record the blocked decision on `screened`, a request to `route`. Return its refusal and decision field."""
        decision = self.guard.record_decision(screened.guarded.decision)
        self.decision_logger.log_screened_request(route, screened, decision)
        return await create_refusal(screened.guarded.refusal_writer, decision), screened.build_decision_field(decision)

    def track_reply(self, reply_future: asyncio.Future[Any], receive: Receive) -> None:
        """Cancel `reply_future` if `receive` reports a disconnect, or if the server shuts down."""
        disconnect_task = asyncio.create_task(_cancel_on_disconnect(receive, reply_future))
        self._pending_replies.add(reply_future)
        reply_future.add_done_callback(self._pending_replies.discard)
        reply_future.add_done_callback(lambda _: disconnect_task.cancel())

    async def shut_down(self) -> None:
        """Cancel unfinished replies, so that their decisions are logged, and flush the log."""
        for reply_future in self._pending_replies:
            reply_future.cancel()
        if self._pending_replies:
            await asyncio.wait(self._pending_replies)
        await asyncio.to_thread(self.decision_logger.flush)


async def _cancel_on_disconnect(receive: Receive, reply_future: asyncio.Future[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    reply_future.cancel()
