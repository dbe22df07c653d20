"""Keep a language model inside one declared scope."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scopeguard.errors import (
    ArtifactError,
    InputError,
    ModelError,
    ModelMismatchError,
    PolicyError,
    ScopeGuardError,
    StoreError,
    TokenError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from scopeguard.artifact.scope import Scope
    from scopeguard.artifact.store import Store
    from scopeguard.classifiers.base import RequestClassifier, Turn, TurnContext
    from scopeguard.classifiers.registry import register_classifier
    from scopeguard.compiler.config import CompilerConfig
    from scopeguard.compiler.generators import OpenAIGenerator
    from scopeguard.compiler.pipeline import compile
    from scopeguard.decision import Decision, JudgeOutcome, Reason, Reply, Verdict
    from scopeguard.gate.judge import JudgeConfig, JudgeRequest
    from scopeguard.gate.openai_judge import OpenAIJudge
    from scopeguard.gate.refusal import Refusal
    from scopeguard.gate.request import GuardedRequest
    from scopeguard.generation.text_batch import DEFAULT_MAX_NEW_TOKENS
    from scopeguard.guard import Guard, load_guard
    from scopeguard.guarded_model import GuardedModel, get_guard, wrap
    from scopeguard.messages import Messages
    from scopeguard.models.loading import load_model
    from scopeguard.monitor.reply_stream import ReplyStream
    from scopeguard.monitor.visible_text import extract_visible_text
    from scopeguard.policy.schema import Policy
    from scopeguard.tokens.issuer import Issuer
    from scopeguard.tokens.verifier import Verifier

# Imported on first use, so that `import scopeguard` does not load torch.
_LAZY_MODULES = {
    "CompilerConfig": "compiler.config",
    "DEFAULT_MAX_NEW_TOKENS": "generation.text_batch",
    "Decision": "decision",
    "Guard": "guard",
    "GuardedModel": "guarded_model",
    "GuardedRequest": "gate.request",
    "Issuer": "tokens.issuer",
    "JudgeConfig": "gate.judge",
    "JudgeOutcome": "decision",
    "JudgeRequest": "gate.judge",
    "Messages": "messages",
    "OpenAIGenerator": "compiler.generators",
    "OpenAIJudge": "gate.openai_judge",
    "Policy": "policy.schema",
    "Reason": "decision",
    "Refusal": "gate.refusal",
    "Reply": "decision",
    "ReplyStream": "monitor.reply_stream",
    "RequestClassifier": "classifiers.base",
    "Scope": "artifact.scope",
    "Store": "artifact.store",
    "Turn": "classifiers.base",
    "TurnContext": "classifiers.base",
    "Verdict": "decision",
    "Verifier": "tokens.verifier",
    "compile": "compiler.pipeline",
    "extract_visible_text": "monitor.visible_text",
    "get_guard": "guarded_model",
    "load_guard": "guard",
    "load_model": "models.loading",
    "register_classifier": "classifiers.registry",
    "wrap": "guarded_model",
}

__all__ = [
    "DEFAULT_MAX_NEW_TOKENS",
    "ArtifactError",
    "CompilerConfig",
    "Decision",
    "Guard",
    "GuardedModel",
    "GuardedRequest",
    "InputError",
    "Issuer",
    "JudgeConfig",
    "JudgeOutcome",
    "JudgeRequest",
    "Messages",
    "ModelError",
    "ModelMismatchError",
    "OpenAIGenerator",
    "OpenAIJudge",
    "Policy",
    "PolicyError",
    "Reason",
    "Refusal",
    "Reply",
    "ReplyStream",
    "RequestClassifier",
    "Scope",
    "ScopeGuardError",
    "Store",
    "StoreError",
    "TokenError",
    "Turn",
    "TurnContext",
    "UnsupportedError",
    "Verdict",
    "Verifier",
    "compile",
    "extract_visible_text",
    "get_guard",
    "load_guard",
    "load_model",
    "register_classifier",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
