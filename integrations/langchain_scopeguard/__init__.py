"""ScopeGuard for LangChain."""

from langchain_scopeguard.chat_model import ChatScopeGuard
from langchain_scopeguard.middleware import ScopeGuardMiddleware
from langchain_scopeguard.runnable import ScopeGuardRunnable
from langchain_scopeguard.tokens import with_token

__all__ = ["ChatScopeGuard", "ScopeGuardMiddleware", "ScopeGuardRunnable", "with_token"]
