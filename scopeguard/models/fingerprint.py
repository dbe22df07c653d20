"""Identification of a model, independent of its dtype and device."""

import hashlib
import json
import re

import torch
from torch import Tensor

from scopeguard.models.activations import ActivationExtractor

SAMPLES_PER_MATRIX = 32
RELATIVE_TOLERANCE = 0.02  # bfloat16 rounds to within 0.4%
FLOAT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
REFERENCE_TEXT = "Tokenizers differ: naïve café, 12,345.67, 東京, def f(x):\n\treturn x"


def compute_tokenizer_digest(extractor: ActivationExtractor) -> str:
    """Return a digest of the base vocabulary and the tokenization. A pad token that was added later does not count."""
    vocabulary = sorted(extractor.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).items())
    return hashlib.sha256(json.dumps([vocabulary, extractor.tokenize([REFERENCE_TEXT])[0].ids]).encode()).hexdigest()


def sample_weights(extractor: ActivationExtractor) -> dict[str, Tensor]:
    """Return evenly spaced values of each layer's float matrices. Quantized and offloaded ones are left out."""
    samples = {}
    for name, weights in extractor.layers.named_parameters():
        if (
            type(weights) is torch.nn.Parameter
            and weights.dtype in FLOAT_DTYPES
            and weights.dim() > 1
            and not weights.is_meta
        ):
            flat = weights.detach().flatten()
            indices = torch.arange(SAMPLES_PER_MATRIX, device=flat.device) * (len(flat) - 1) // (SAMPLES_PER_MATRIX - 1)
            samples[name.replace(".base_layer", "")] = flat[indices].float().cpu()
    return samples


def compute_fingerprint(extractor: ActivationExtractor) -> str:
    """Return a digest of the tokenizer, the shape and samples of the weights."""
    digest = hashlib.sha256(
        f"{compute_tokenizer_digest(extractor)} {len(extractor.layers)} {extractor.hidden_size}".encode()
    )
    for name, values in sorted(sample_weights(extractor).items()):
        digest.update(name.encode() + values.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()


def find_differing_weights(extractor: ActivationExtractor, recorded: dict[str, Tensor]) -> str | None:
    """Return the name of a matrix whose samples differ from those in `recorded`."""
    recorded = _strip_adapter_names(recorded)
    for name, values in _strip_adapter_names(sample_weights(extractor)).items():
        if name in recorded and not (values - recorded[name]).norm() <= RELATIVE_TOLERANCE * recorded[name].norm():
            return name
    return None


def lacks_adapter(extractor: ActivationExtractor, recorded: dict[str, Tensor]) -> bool:
    """Return whether `recorded` has a trained LoRA adapter that the model has neither loaded nor merged."""
    samples = sample_weights(extractor)
    adapted = [
        name.partition(".lora_B.")[0] for name, values in recorded.items() if ".lora_B." in name and values.any()
    ]
    loaded = {name.partition(".lora_B.")[0] for name in samples if ".lora_B." in name}
    missing = [f"{module}.weight" for module in adapted if module not in loaded]
    missing = [name for name in missing if int(name.partition(".")[0]) < len(extractor.layers)]
    # Merging changes the base matrices. Quantized ones have no samples, so a merge cannot be shown.
    merged = (
        not torch.equal(samples[name].bfloat16(), recorded[name].bfloat16())
        for name in missing
        if name in samples and name in recorded
    )
    return bool(missing) and not any(merged)


def _strip_adapter_names(samples: dict[str, Tensor]) -> dict[str, Tensor]:
    return {re.sub(r"(\.lora_[AB])\.[^.]+", r"\1", name): values for name, values in samples.items()}
