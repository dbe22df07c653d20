"""Generators write example prompts for a topic, when a policy has few of its own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx
import torch
from torch import Tensor

from scopeguard.compiler.cache import compute_key
from scopeguard.compiler.config import GeneratorConfig
from scopeguard.errors import ModelError
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.fingerprint import compute_fingerprint
from scopeguard.models.generation import (
    generate_greedily,
    get_context_length,
    get_special_token_ids,
    pad_left,
    strip_after_eos,
)

REQUEST_TIMEOUT_SECONDS = 120

# A small model writes better by continuing a list than by following an instruction.
FEW_SHOT_TEMPLATE = """Messages that people typed to chatbots, by subject.

Subject: house plants (gardening help)
- why are my fern's leaves turning brown
- Which pot size does a young lemon tree need?
- remind me how often to water a cactus

Subject: late parcels (courier support)
- Tracking hasn't moved since Monday.
- can i get the shipping fee back
- Please send it to my office instead

Subject: {subject}
-"""
INSTRUCTION_TEMPLATE = (
    "Write 12 varied messages that different people might type to a chatbot on this subject: {subject}. Mix questions, "
    "commands and terse fragments. Put one on each line, and write nothing else."
)


class Generator(Protocol):
    """The interface of a generator."""

    @property
    def name(self) -> str:
        """Recorded in the artifact, and part of the key under which the output is cached."""

    def write(self, subjects: Sequence[str]) -> list[str]:
        """Return a text with one prompt on each line for each of `subjects`."""


class LocalGenerator:
    """Writes prompts with a causal LM. By default, the compiler uses the model that it compiles for.

    Args:
        model: A transformers causal LM.
        tokenizer: The model's tokenizer.
        layers: The path of the decoder layers, for a model in which they cannot be found.
        config: The sampling parameters.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        layers: str | None = None,
        *,
        config: GeneratorConfig = GeneratorConfig(),  # noqa: B008
    ) -> None:
        self._extractor = ActivationExtractor(model, tokenizer, layers)
        self._config = config
        digest = compute_key(compute_fingerprint(self._extractor), config, FEW_SHOT_TEMPLATE)
        self.name = f"{self._extractor.base_model.name_or_path}@{digest[:12]}"

    def write(self, subjects: Sequence[str]) -> list[str]:
        """Return a text with one prompt on each line for each of `subjects`."""
        extractor = self._extractor
        config = self._config
        tokenizer = extractor.tokenizer
        random_generator = torch.Generator().manual_seed(config.seed)
        eos_token_ids, pad_token_id = get_special_token_ids(extractor.base_model.generation_config, tokenizer)

        def add_gumbel_noise(input_ids: Tensor, scores: Tensor) -> Tensor:
            """Make greedy search do top-k sampling, without using the global random state."""
            top = scores.topk(min(config.top_k, scores.shape[1]))
            noise = -torch.empty(top.values.shape).exponential_(generator=random_generator).log().to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, top.indices, top.values / config.temperature + noise)

        rows = [tokenizer.encode(FEW_SHOT_TEMPLATE.format(subject=subject)) for subject in subjects]
        if max(map(len, rows)) + config.max_new_tokens > get_context_length(extractor.base_model):
            return [""] * len(rows)
        texts = []
        for start in range(0, len(rows), config.batch_size):
            batch = pad_left(rows[start : start + config.batch_size], pad_token_id, extractor.device)
            completions = generate_greedily(
                extractor, batch, config.max_new_tokens, logits_processor=[add_gumbel_noise]
            )
            for token_ids in completions:
                completion = tokenizer.decode(strip_after_eos(token_ids, eos_token_ids))
                text, blank_line, _ = completion.partition("\n\n")
                if not blank_line:
                    text = text.rpartition("\n")[0]  # the last line may be incomplete
                texts.append(text)
        return texts


@dataclass(frozen=True)
class OpenAIGenerator:
    """Writes prompts with a model behind an OpenAI-compatible API.

    Attributes:
        url: The base URL, which ends in /v1.
        model: The model's name in that API.
        api_key: The bearer token, by default the value of `SCOPEGUARD_GENERATOR_KEY`.
    """

    url: str
    model: str
    api_key: str | None = field(default_factory=lambda: os.environ.get("SCOPEGUARD_GENERATOR_KEY"), repr=False)

    @property
    def name(self) -> str:
        return self.model  # not the URL, which may hold a secret and would go into the artifact

    def write(self, subjects: Sequence[str]) -> list[str]:
        """Return a text with one prompt on each line for each of `subjects`."""
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        try:
            with httpx.Client(base_url=self.url, headers=headers, timeout=REQUEST_TIMEOUT_SECONDS) as client:
                return [self._request_prompts(client, subject) for subject in subjects]
        except httpx.HTTPStatusError as error:
            raise ModelError(f"The generator answered with HTTP {error.response.status_code}.") from None
        except (httpx.HTTPError, httpx.InvalidURL, LookupError, ValueError, TypeError) as error:
            raise ModelError(f"The generator gave no usable answer ({type(error).__name__}). Check its URL.") from None

    def _request_prompts(self, client: httpx.Client, subject: str) -> str:
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": INSTRUCTION_TEMPLATE.format(subject=subject)}],
        }
        response = client.post("chat/completions", json=body).raise_for_status().json()
        return str(response["choices"][0]["message"]["content"] or "")
