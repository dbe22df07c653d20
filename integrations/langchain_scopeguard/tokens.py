"""Policy tokens in a `RunnableConfig`."""

from langchain_core.runnables import RunnableConfig, ensure_config
from pydantic import SecretStr

# LangChain copies configurable strings into traces, except under keys that start with two underscores.
TOKEN_KEY = "__scopeguard_token"


def with_token(token: str, config: RunnableConfig | None = None) -> RunnableConfig:
    """Return a copy of `config` that carries the policy `token` and keeps it out of traces and checkpoints."""
    config = config or {}
    configurable = {**config.get("configurable", {}), TOKEN_KEY: SecretStr(token)}
    return {**config, "configurable": configurable}


def get_token(config: RunnableConfig | None = None) -> str | None:
    """Return the policy token in `config`, or else the one in the current run's config."""
    token: SecretStr | str | None = ensure_config(config)["configurable"].get(TOKEN_KEY)
    if token is None:
        token = ensure_config()["configurable"].get(TOKEN_KEY)
    if isinstance(token, SecretStr):
        return token.get_secret_value()
    return token
