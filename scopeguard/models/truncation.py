"""Loading of only the lowest decoder layers of a model.

The config keeps its `num_hidden_layers`, since some architectures derive weight shapes, cache sharing or scale factors
from it. The upper layers are deleted after the model is constructed, and before its weights are read.
"""

import re
from typing import Any

from scopeguard.models.layers import NUM_LOADED_LAYERS_ATTRIBUTE, find_layers


def load_truncated_model(auto_class: Any, source: str, config: Any, num_layers: int, **options: Any) -> Any:
    """Return `auto_class.from_pretrained(source, config=config, **options)` with its lowest `num_layers` layers."""
    model_class = auto_class._model_mapping[type(config)]

    def initialize_model(model: Any, *args: Any, **kwargs: Any) -> None:
        model.__class__ = model_class  # transformers looks up conversions and kernels by the class
        model_class.__init__(model, *args, **kwargs)
        _delete_upper_layers(model, num_layers)

    attributes = {"__init__": initialize_model, "__module__": model_class.__module__}
    truncating_class = type(model_class.__name__, (model_class,), attributes)
    loader_class: Any = type(auto_class.__name__, (auto_class,), {"_model_mapping": {type(config): truncating_class}})
    return loader_class.from_pretrained(source, config=config, **options)


def _delete_upper_layers(model: Any, num_layers: int) -> None:
    layers = find_layers(model)
    layers_path = next(name for name, module in model.named_modules() if module is layers)
    prefixes = tuple(f"{layers_path}.{index}." for index in range(num_layers, len(layers)))
    del layers[num_layers:]
    setattr(model, NUM_LOADED_LAYERS_ATTRIBUTE, len(layers))
    model.all_tied_weights_keys = {
        target: source for target, source in model.all_tied_weights_keys.items() if not target.startswith(prefixes)
    }
    ignored_patterns = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored_patterns, *map(re.escape, prefixes)}
