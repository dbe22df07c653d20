"""ScopeGuard for the OpenAI Agents SDK."""

from openai_agents_scopeguard.guardrails import GuardrailInfo, add_guardrails

__all__ = ["GuardrailInfo", "add_guardrails"]
