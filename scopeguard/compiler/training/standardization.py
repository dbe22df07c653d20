"""Standardization of a head's inputs during training. The trained head takes raw inputs."""

from dataclasses import dataclass

from torch import Tensor

MIN_INPUT_STD = 1e-3


@dataclass(frozen=True)
class Standardization:
    """Clamps each input to the range from `input_min` to `input_max`, subtracts `mean`, and multiplies by `scale`."""

    input_min: Tensor
    input_max: Tensor
    mean: Tensor
    scale: Tensor

    def transform_inputs(self, inputs: Tensor) -> Tensor:
        return (inputs.clamp(self.input_min, self.input_max) - self.mean) * self.scale

    def convert_to_raw_layer(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and bias that act on clamped raw inputs as `weight` and `bias` do on standardized ones."""
        raw_weight = weight * self.scale[:, None]
        return raw_weight, bias - self.mean @ raw_weight


def fit_standardization(inputs: Tensor, quantile: float, input_mask: Tensor | bool = True) -> Standardization:
    """Clamp at `quantile` and its complement. An input that is constant or outside `input_mask` gets scale 0."""
    input_min = inputs.quantile(quantile, 0)
    input_max = inputs.quantile(1 - quantile, 0)
    clamped_inputs = inputs.clamp(input_min, input_max)
    scale = ((input_max > input_min) & input_mask) / clamped_inputs.std(0).clamp(min=MIN_INPUT_STD)
    return Standardization(input_min, input_max, clamped_inputs.mean(0), scale)
