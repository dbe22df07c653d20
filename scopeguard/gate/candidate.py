"""Candidate versions of scopes, which are screened beside the enforced ones and block nothing."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from scopeguard.artifact.scope import Scope
from scopeguard.decision import Decision
from scopeguard.errors import InputError
from scopeguard.gate.judge import JudgeSession
from scopeguard.gate.provider import MAX_CACHED_VERDICTS, MAX_LOADED_GRANTS, GateProvider
from scopeguard.gate.request import GuardedRequest
from scopeguard.gate.screening import Gate, run_gates
from scopeguard.lru_cache import LruCache


class Candidate:
    """Decides as the guard of `provider` would without a judge, if `scopes` replaced the scopes of the same names."""

    def __init__(self, provider: GateProvider, scopes: Sequence[Scope]) -> None:
        self._provider = provider
        self._scopes_by_name = {scope.name: provider.loader.load_scope(scope) for scope in scopes}
        if len(self._scopes_by_name) != len(scopes):
            raise InputError(f"Name one candidate for each scope; got {', '.join(scope.ref for scope in scopes)}.")
        # Separate from the guard's caches, so that a candidate evicts none of its verdicts or gates.
        self._verdict_cache = LruCache(MAX_CACHED_VERDICTS)
        self._gate_cache = LruCache(MAX_LOADED_GRANTS)

    def applies_to(self, request: GuardedRequest) -> bool:
        """Return whether a candidate replaces one of the scopes of `request`."""
        return any(
            self._scopes_by_name.get(scope.manifest.policy.name, scope).digest != scope.digest
            for gate in request.granted_gates
            for scope in gate.group.scopes
        )

    def check_request(self, request: GuardedRequest) -> Decision:
        """Return the candidate's decision on the messages of `request`. Nothing is recorded."""
        key = tuple(gate.group.key for gate in request.granted_gates)
        gates = self._gate_cache.get_or_create(key, lambda: self._create_gates(request.granted_gates))
        with torch.inference_mode():
            ((result, _),) = run_gates(gates, [request.source], [JudgeSession()])
        return replace(result.decision, shadow=True)

    def _create_gates(self, enforced_gates: Sequence[Gate]) -> list[Gate]:
        enforced_scopes = [scope for gate in enforced_gates for scope in gate.group.scopes]
        scopes = [self._scopes_by_name.get(scope.manifest.policy.name, scope) for scope in enforced_scopes]
        # The history holds the refusals of the enforced versions.
        enforced_refusals = tuple(refusal for gate in enforced_gates for refusal in gate.refusals)
        return [
            replace(gate, refusals=gate.refusals + enforced_refusals, verdict_cache=self._verdict_cache, judge=None)
            for gate in self._provider.create_gates(list(dict.fromkeys(scopes)))
        ]
