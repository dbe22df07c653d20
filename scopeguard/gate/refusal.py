"""The text of a refusal: the policy's, or that of an `on_refusal` callback."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from scopeguard.decision import Decision
from scopeguard.messages import Messages, replace_surrogates
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.scopes.group import ScopeGroup
from scopeguard.tokens.claims import Claims

# Ends a callback's text, so that any replica recognizes it as a refusal in a later request's history. These are a word
# joiner and an invisible separator, which render as nothing and are not whitespace.
REFUSAL_MARKER = "\u2060\u2063"

logger = logging.getLogger("scopeguard.refusals")


@dataclass(frozen=True)
class Refusal:
    """The argument of an `on_refusal` callback.

    Attributes:
        decision: The blocked decision, on the request or on its reply.
        messages: The request's conversation, in OpenAI's format.
        text: The policy's refusal.
        subject: The subject of the policy token, or None if the scopes are fixed.
        request_id: The server's id of the request, or None outside a server.
    """

    decision: Decision
    messages: Messages
    text: str
    subject: str | None = None
    request_id: str | None = None


RefusalCallback = Callable[[Refusal], str | None]


@dataclass
class RefusalWriter:
    """Creates the refusal of one request, which has `messages` and a verified `token`. It calls `callback` once."""

    callback: RefusalCallback | None
    group: ScopeGroup
    template: ChatTemplate
    messages: Messages
    token: str | None = field(repr=False)
    request_id: str | None = None
    text: str | None = field(default=None, init=False)  # set by the first blocked decision

    def create_text(self, decision: Decision) -> str:
        """Return the refusal for `decision`. Unless that is blocked, it is the policy's."""
        policy_text = self.group.get_scope(decision).manifest.policy.refusal
        if self.callback is None or not decision.blocked:
            return policy_text
        if self.text is None:
            self.text = self._run_callback(self.callback, decision, policy_text)
        return self.text

    def _run_callback(self, callback: RefusalCallback, decision: Decision, policy_text: str) -> str:
        messages = self.messages
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        subject = Claims.decode_unverified(self.token).subject if self.token else None
        try:
            text = callback(Refusal(decision, messages, policy_text, subject, self.request_id))
            if not isinstance(text, str | None):
                raise TypeError(f"on_refusal returned {type(text).__name__}, not str or None.")
        except Exception:
            logger.exception("on_refusal failed, so the policy's refusal is used.")
            return policy_text
        if text is None or not text.strip():
            return policy_text
        escaped_text: str = self.template.escape_markers(replace_surrogates(text))
        if escaped_text.strip().endswith(policy_text):
            return escaped_text
        return escaped_text + REFUSAL_MARKER
