"""ScopeGuard's exception classes."""


class ScopeGuardError(Exception):
    """Base class. The message is one line that names the cause and, where there is one, the fix."""


class PolicyError(ScopeGuardError):
    """A policy or a prompt file is invalid or unreadable."""


class ArtifactError(ScopeGuardError):
    """A scope's artifact is corrupt or has an unknown format."""


class StoreError(ScopeGuardError):
    """A ref is malformed or missing, or the store cannot be written."""


class ModelError(ScopeGuardError):
    """A model cannot be loaded, or its activations cannot be extracted."""


class ModelMismatchError(ModelError):
    """A scope was compiled for other weights or another tokenizer."""


class InputError(ScopeGuardError):
    """A request is malformed."""


class UnsupportedError(ScopeGuardError):
    """A generation mode or option cannot be guarded."""


class TokenError(ScopeGuardError):
    """A policy token is missing or invalid. The message never contains the token."""
