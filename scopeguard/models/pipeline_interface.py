"""What `pipeline("text-generation")` needs of a model, besides `generate`."""

from typing import Any, Self

import torch

from scopeguard.errors import UnsupportedError
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.generation import get_context_length


class PipelineInterface:
    """Exposes the attributes of the model of `extractor`, and none of the methods that run it."""

    input_modalities = output_modalities = ("text",)

    def __init__(self, extractor: ActivationExtractor) -> None:
        self.tokenizer = extractor.tokenizer
        self._extractor = extractor

    @property
    def config(self) -> Any:
        return self._extractor.base_model.config

    @property
    def generation_config(self) -> Any:
        return self._extractor.base_model.generation_config

    @property
    def device(self) -> torch.device:
        return self._extractor.device

    @property
    def dtype(self) -> Any:
        return self._extractor.base_model.dtype

    @property
    def context_length(self) -> int:
        return get_context_length(self._extractor.base_model)

    def can_generate(self) -> bool:
        return True

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self._extractor.model.to(*args, **kwargs)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError("A guarded model gives no raw logits, since they would bypass the gate. Call generate.")

    forward = generate_batch = __call__
