"""The gates that apply to a request: those of fixed scopes, or those that its policy token grants."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from scopeguard.artifact.scope import Scope
from scopeguard.artifact.store import Store
from scopeguard.classifiers.registry import create_classifier
from scopeguard.errors import InputError, TokenError
from scopeguard.gate.judge import JudgeRunner
from scopeguard.gate.refusal import REFUSAL_MARKER
from scopeguard.gate.screening import Gate
from scopeguard.lru_cache import LruCache
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.monitor.reply_monitor import ReplyMonitor
from scopeguard.scopes.encoders import create_feature_cache
from scopeguard.scopes.group import group_scopes
from scopeguard.scopes.loader import LoadedScope, ScopeLoader, report_malformed_artifact
from scopeguard.tokens.verifier import Verifier

MAX_LOADED_SCOPES = 256
MAX_LOADED_GRANTS = 32
MAX_CACHED_VERDICTS = 10_000

Scopes = Scope | Sequence[Scope] | Store | Verifier


class GateProvider:
    def __init__(
        self,
        scope: Scopes,
        extractor: ActivationExtractor,
        template: ChatTemplate,
        *,
        early_exit: bool,
        judge: JudgeRunner | None,
    ) -> None:
        self._template = template
        self._early_exit = early_exit
        self._judge = judge
        self._feature_cache = create_feature_cache()
        self._verdict_cache = LruCache(MAX_CACHED_VERDICTS)
        self._scope_cache = LruCache(MAX_LOADED_SCOPES)
        self._grant_cache = LruCache(MAX_LOADED_GRANTS)
        self.loader = ScopeLoader(extractor, self._feature_cache)
        self.verifier: Verifier | None = None
        self.fixed_gates: list[Gate] = []
        if isinstance(scope, Store | Verifier):
            self.verifier = Verifier(scope) if isinstance(scope, Store) else scope
            return
        scopes: Sequence[Any] = scope if isinstance(scope, list | tuple) else [scope]
        if not scopes or not all(isinstance(item, Scope) for item in scopes):
            raise InputError("Pass a Scope, a list of them, or a Store. Store().get(ref) turns a ref into a Scope.")
        self.fixed_gates = self.create_gates([self.loader.load_scope(item) for item in scopes])

    def get_gates(self, token: str | None) -> list[Gate]:
        """Verify `token`, and return a gate for each group of the scopes that apply."""
        verifier = self.verifier
        if verifier is None:
            if token is not None:
                raise TokenError("This guard has a fixed scope. To take tokens, wrap the model with a Store.")
            return self.fixed_gates
        grants = verifier.verify(token).scopes

        def load_scope(ref: str, digest: str) -> LoadedScope:
            return self.loader.load_scope(verifier.load_scope(ref, digest))

        def load_gates() -> list[Gate]:
            scopes = [self._scope_cache.get_or_create(grant, partial(load_scope, *grant)) for grant in grants]
            return self.create_gates(scopes)

        return self._grant_cache.get_or_create(grants, load_gates)

    def clear_caches(self) -> None:
        self._feature_cache.clear()
        self._verdict_cache.clear()
        if self._judge:
            self._judge.clear_cache()

    def create_gates(self, scopes: list[LoadedScope]) -> list[Gate]:
        """Return a gate for each group of `scopes`."""
        gates = []
        for group in group_scopes(scopes):
            with report_malformed_artifact(", ".join(scope.ref for scope in group.scopes)):
                classifier = create_classifier(group, early_exit=self._early_exit)
                monitor = ReplyMonitor(group)
            refusals = (*group.refusals, REFUSAL_MARKER)
            gates.append(Gate(group, classifier, monitor, self._template, self._verdict_cache, refusals, self._judge))
        return gates
