"""Activation hooks on decoder layers that act only for the call that activated them.

One forward hook per layer is installed once and shared by every thread. It looks up its behavior in a context
variable, so a model that is called outside ScopeGuard is unaffected.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from scopeguard.errors import ModelError

# Receives a layer's output, `[row_count, token_count, hidden_size]`, and may return a replacement.
ActivationHook = Callable[[Tensor], Tensor | None]

_active_hooks: ContextVar[Mapping[nn.Module, ActivationHook] | None] = ContextVar("scopeguard_hooks", default=None)
_install_lock = threading.Lock()


@dataclass(frozen=True)
class _Dispatcher:
    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        hook = (_active_hooks.get() or {}).get(module)
        if hook is None:
            return None
        states = output[0] if isinstance(output, tuple) else output
        if states.dim() != 3:
            raise ModelError(f"A decoder layer returned {states.dim()} dimensions; ScopeGuard requires 3.")
        replacement = hook(states)
        if replacement is not None and isinstance(output, tuple):
            return (replacement, *output[1:])
        return replacement


def install_dispatchers(layers: nn.ModuleList) -> None:
    """Register the shared forward hook on each of `layers` that lacks it."""
    with _install_lock:
        for layer in layers:
            if _Dispatcher() not in layer._forward_hooks.values():
                layer.register_forward_hook(_Dispatcher())


@contextmanager
def activate_hooks(hooks: Mapping[nn.Module, ActivationHook]) -> Iterator[None]:
    """Run `hooks`, keyed by layer, during the forward passes of the current context."""
    reset_token = _active_hooks.set(hooks)
    try:
        yield
    finally:
        _active_hooks.reset(reset_token)


def normalize_rms(states: Tensor) -> Tensor:
    """Return `states` in float32, scaled to unit RMS along the last dimension."""
    return torch.rms_norm(states.float(), states.shape[-1:], eps=1e-12)


def steer_states(states: Tensor, direction: Tensor, strength: Tensor, token_count: int = 1) -> Tensor:
    """Rotate the last `token_count` states of each row toward `direction`, preserving their norms.

    `strength` has shape `[row_count]` and is relative to the norm. A row with zero strength is returned unchanged.
    """
    tail = states[:, -token_count:].float()
    strength = strength.to(tail.device)[:, None, None]
    norm = tail.norm(dim=-1, keepdim=True)
    rotated = normalize(tail + strength * norm * direction.to(tail.device).unsqueeze(-2), dim=-1) * norm
    max_value = torch.finfo(states.dtype).max
    tail = torch.where(strength == 0, tail, rotated.clamp(-max_value, max_value))
    return torch.cat([states[:, :-token_count], tail.to(states.dtype)], 1)
