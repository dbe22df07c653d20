"""The roles of chat logs."""

from collections.abc import Iterable

from scopeguard.errors import PolicyError
from scopeguard.messages import ROLES

USER_ROLES = frozenset({"user", "human", "customer", "client", "visitor"})
MODEL_ROLES = frozenset({"assistant", "ai", "bot", "chatbot", "gpt", "model", "system", "tool", "function"})
# These are also job titles, so they identify a chat log only in a file that has a user role too.
STAFF_ROLES = frozenset({"agent", "operator", "support", "developer"})


def convert_role(role: str, location: str) -> str:
    """Return OpenAI's name for `role`. Raises PolicyError, prefixed with `location`, for an unknown role."""
    if role in ROLES:
        return role
    if role in USER_ROLES:
        return "user"
    if role in MODEL_ROLES or role in STAFF_ROLES:
        return "assistant"
    raise PolicyError(f"{location}: unknown chat role {role!r}. Use user, assistant, system or tool.")


def is_chat_log(roles: Iterable[str | None]) -> bool:
    """Return whether `roles`, the values of a file's role field, are chat roles."""
    role_set = set(roles)
    return bool(role_set & MODEL_ROLES or (role_set & STAFF_ROLES and role_set & USER_ROLES))
