"""Loading a model, in the dtype that is fastest on its device."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils import CONFIG_NAME
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, find_adapter_config_file

from scopeguard.errors import ModelError
from scopeguard.models.truncation import load_truncated_model

T = TypeVar("T")
DeviceMap = str | dict[str, str | int]

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def select_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def select_dtype(device: str) -> torch.dtype:
    """Return bfloat16 if `device` computes in it natively, else float32, which is faster than emulation."""
    device_type = torch.device(device).type
    has_bfloat16 = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device_type == "cuda"
        else device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    )
    return torch.bfloat16 if has_bfloat16 else torch.float32


def load_cached_first(name: str, load_files: Callable[[str], T], revision: str | None = None) -> T:
    """Call `load_files` with the cached directory of the Hub model `name` at `revision`, or with `name` if that fails.

    Given a name, transformers contacts the Hub even with `local_files_only`, and retries for minutes when offline.
    """
    if not Path(name).is_dir():
        for filename in (CONFIG_NAME, ADAPTER_CONFIG_NAME):
            with suppress(OSError, ValueError):  # the cache may lack some of the files
                if isinstance(path := try_to_load_from_cache(name, filename, revision=revision), str):
                    return load_files(str(Path(path).parent))
    return load_files(name)


def load_model(
    name: str,
    *,
    device: str | None = None,
    dtype: str | None = None,
    layers: int | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """Return a causal language model and its tokenizer.

    Args:
        name: A Hub name, or the directory of a model or of a LoRA adapter.
        device: A torch device. Default: CUDA if available, else the CPU.
        dtype: "float32", "bfloat16" or "float16". Default: the fastest on `device`.
        layers: Load only this many of the lowest decoder layers.
        device_map: In place of `device`, transformers' placement of the modules, such as "auto" for several GPUs.
        revision: The branch, tag or commit of a Hub model.
    """
    if dtype is not None and dtype not in DTYPES:
        raise ModelError(f"Unknown dtype {dtype!r}; use one of {', '.join(DTYPES)}.")
    if device is not None and device_map is not None:
        raise ModelError(f"Pass device={device!r} or device_map={device_map!r}, not both.")
    if revision is not None and Path(name).is_dir():
        raise ModelError(f"revision={revision!r} applies only to a Hub model, and {name!r} is a directory.")
    try:
        device = device or _select_main_device(device_map)
        torch_dtype = DTYPES[dtype] if dtype else select_dtype(device)
        model, tokenizer = _load_checkpoint(name, revision, layers, {"dtype": torch_dtype, "device_map": device_map})
        model.name_or_path = model.config.name_or_path = name  # not the cached directory, or an adapter's base model
        if device_map is None:
            model.to(device)
        return model.eval(), tokenizer
    except (OSError, ValueError, RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load the model {name!r}. Check its name and your connection. {cause}") from error


def _select_main_device(device_map: DeviceMap | None) -> str:
    """Return the device that determines the default dtype."""
    placements = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    if all(str(placement) == "cpu" for placement in placements):
        return "cpu"
    return select_device()


def _load_checkpoint(
    name: str, revision: str | None, num_layers: int | None, model_options: dict[str, Any]
) -> tuple[Any, Any]:
    """Return the model or adapted model `name` and its tokenizer. `model_options` go to `from_pretrained`."""

    def load_files(source: str) -> tuple[Any, Any]:
        try:
            config = AutoConfig.from_pretrained(source, revision=revision)
        except (OSError, ValueError):
            adapter_config_path = find_adapter_config_file(source, revision=revision)
            if adapter_config_path is None:
                raise
            return load_adapted_model(source, json.loads(Path(adapter_config_path).read_bytes()))
        auto_class = _select_auto_class(config)
        if num_layers is None:
            model = auto_class.from_pretrained(source, config=config, revision=revision, **model_options)
        else:
            model = load_truncated_model(auto_class, source, config, num_layers, revision=revision, **model_options)
        return model, _load_tokenizer(source, revision)

    def load_adapted_model(source: str, adapter_config: dict[str, Any]) -> tuple[Any, Any]:
        base_name = adapter_config["base_model_name_or_path"]
        model, tokenizer = _load_checkpoint(base_name, adapter_config.get("revision"), num_layers, model_options)
        model.load_adapter(source, adapter_kwargs={"revision": revision})
        with suppress(OSError):  # an adapter need not have a tokenizer of its own
            if cached_file(source, "tokenizer_config.json", revision=revision):
                tokenizer = _load_tokenizer(source, revision)
        return model, tokenizer

    return load_cached_first(name, load_files, revision)


def _select_auto_class(config: Any) -> Any:
    """Return the class that loads `config`. Some models, such as Mistral 3, are registered only as multimodal."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise ModelError(f"A model with model_type={config.model_type!r} is not a causal language model.")


def _load_tokenizer(source: str, revision: str | None) -> Any:
    # With mistral-common installed, a Mistral tokenizer would otherwise have no `tokenizers` backend.
    return AutoTokenizer.from_pretrained(source, revision=revision, mistral_format=False)
