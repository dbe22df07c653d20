"""Server configuration."""

from dataclasses import dataclass
from pathlib import Path

from scopeguard.decision import DEFAULT_JUDGE_TIMEOUT_SECONDS

DEFAULT_LOCAL_MAX_TOKENS = 1024


@dataclass(frozen=True)
class Settings:
    """Each field corresponds to the `scopeguard serve` option of the same name."""

    store: Path
    model: str | None = None  # by default, the one that the store's scopes were compiled for
    device: str | None = None
    dtype: str | None = None
    upstream: str | None = None
    system: str | None = None
    trust_system: bool = False
    shadow: bool = False
    log: Path | None = None
    log_prompts: bool = False
    max_tokens: int | None = None  # by default `DEFAULT_LOCAL_MAX_TOKENS`, and no limit with `upstream`
    max_batch: int = 16
    max_queue: int = 64
    max_body: int = 2**20
    judge: str | None = None
    judge_url: str | None = None
    judge_timeout: float = DEFAULT_JUDGE_TIMEOUT_SECONDS
    on_refusal: str | None = None  # as module:function
    candidates: tuple[str, ...] = ()  # the refs of `--candidate`
    replica: str | None = None  # by default, the host name
