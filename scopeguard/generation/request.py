"""The inputs of guarded generation."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from scopeguard.decision import MAX_PRIORITY_REPLY_TOKENS, Decision
from scopeguard.errors import ModelMismatchError, UnsupportedError
from scopeguard.generation.trace import ReplyTrace
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.generation import get_special_token_ids
from scopeguard.models.grammar import GrammarCompiler
from scopeguard.models.prompt_renderer import PromptRenderer
from scopeguard.models.reply_parser import ReplyFormat
from scopeguard.monitor.context import ReplyContext
from scopeguard.monitor.reply_monitor import ReplyMonitor
from scopeguard.scopes.loader import LoadedScope


@dataclass
class GenerationRequest:
    """One screened prompt. Setting `cancelled` stops its reply."""

    prompt_ids: list[int]
    decision: Decision  # the gate's
    is_vague: bool
    monitor: ReplyMonitor
    context: ReplyContext
    create_refusal: Callable[[Decision], str]
    is_priority: bool = False  # the reply is not steered, and need not be in scope
    is_deferred: bool = False  # the reply is not steered, and is held back and judged as text when it is complete
    max_new_tokens: int | None = None  # for this row alone
    stop_strings: tuple[str, ...] = ()
    cancelled: threading.Event = field(default_factory=threading.Event)
    reply_format: ReplyFormat | None = None  # None if the reply is plain text
    grammar: str | None = None
    trace: ReplyTrace | None = None  # filled while the reply is generated

    @property
    def scope(self) -> LoadedScope:
        return self.monitor.group.get_scope(self.decision)

    def is_exempt(self, token_count: int) -> bool:
        """Return whether a reply of `token_count` tokens passes whatever its topic."""
        return self.is_priority and token_count <= MAX_PRIORITY_REPLY_TOKENS


@dataclass(frozen=True)
class GenerationSetup:
    """A model and the layers that act on its replies.

    `guidance` is True for the feedback loop, False for none, or a fixed fraction of the compiled strength.
    """

    extractor: ActivationExtractor
    template: ChatTemplate
    guidance: bool | float
    monitor: bool

    @cached_property
    def renderer(self) -> PromptRenderer:
        return PromptRenderer(self.template)

    @cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        model = self.extractor.base_model
        eos_token_ids, _ = get_special_token_ids(model.generation_config, self.extractor.tokenizer)
        return GrammarCompiler(self.extractor.tokenizer, model.config.get_text_config().vocab_size, eos_token_ids)

    def validate_scope(self, scope: LoadedScope) -> None:
        """Raise if `scope` cannot be used to generate with this model and these layers."""
        if scope.manifest.model.num_layers != len(self.extractor.layers):
            raise ModelMismatchError(
                f"Scope {scope.ref!r} requires num_layers={scope.manifest.model.num_layers} to generate; the model has "
                f"num_layers={len(self.extractor.layers)}. Load all of its layers."
            )
        has_monitor = scope.manifest.monitor.is_calibrated
        if (self.guidance and scope.manifest.guidance is None) or (self.monitor and not has_monitor):
            options = "guidance=False" if has_monitor else "guidance=False, monitor=False"
            raise UnsupportedError(f"{scope.ref} was compiled with gate_only. Recompile it, or wrap with {options}.")
