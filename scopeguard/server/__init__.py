"""An OpenAI-compatible server whose API keys are policy tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scopeguard.server.settings import Settings

if TYPE_CHECKING:
    from scopeguard.server.app import create_app

__all__ = ["Settings", "create_app"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `Settings` requires neither torch nor the `server` extra.
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.app").create_app
