"""Training of steering vectors, so that the steered model predicts what a prompted model did."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from scopeguard.compiler.reply_config import SteeringConfig
from scopeguard.compiler.training.sampling import Completion
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.generation import pad_left
from scopeguard.models.hooks import activate_hooks, steer_states

# Other cache layers, such as recurrent ones, are updated in place, which gradients cannot pass through.
REUSABLE_CACHE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class DistillationBatch:
    """Rows of prompt token ids, and the `completions` that the steered model should predict after them.

    Steering starts at a prompt's last token, so the tokens before it are processed only once.
    """

    def __init__(
        self, extractor: ActivationExtractor, prompts: Sequence[list[int]], completions: Sequence[Completion]
    ) -> None:
        self._extractor = extractor
        device = extractor.device
        prompt_batch = pad_left(prompts, 0, device)
        reply_ids = pad_sequence([torch.tensor(item.token_ids) for item in completions], batch_first=True).to(device)
        self._steered_count = reply_ids.shape[1]
        # Attention is causal, and padding has probability 0 as a target, so padding on the right needs no mask.
        input_ids = torch.cat([prompt_batch["input_ids"], reply_ids[:, :-1]], 1)
        self._mask = torch.cat([prompt_batch["attention_mask"], torch.ones_like(reply_ids[:, :-1])], 1)
        position_ids = (self._mask.cumsum(1) - 1).clamp(min=0)
        self._candidate_ids = pad_sequence([item.candidate_ids for item in completions], batch_first=True).to(device)
        probabilities = [item.candidate_probabilities for item in completions]
        self._probabilities = pad_sequence(probabilities, batch_first=True).to(device)
        self._inputs = {"input_ids": input_ids, "position_ids": position_ids}
        self._cache = None
        cached_count = input_ids.shape[1] - self._steered_count
        if cached_count:
            prefix_inputs = {name: tensor[:, :cached_count] for name, tensor in self._inputs.items()}
            with extractor.use_eval_mode():
                output = extractor.model(
                    **prefix_inputs, attention_mask=self._mask[:, :cached_count], logits_to_keep=1, use_cache=True
                )
            cache_layers = getattr(output.get("cache"), "layers", ())
            if cache_layers and all(type(layer) in REUSABLE_CACHE_LAYERS for layer in cache_layers):
                self._cache = output.cache
                self._inputs = {name: tensor[:, cached_count:] for name, tensor in self._inputs.items()}

    def compute_loss(self, layers: Sequence[int], vectors: Tensor) -> Tensor:
        """Return the mean cross-entropy from the completions' distributions, with `vectors` added at `layers`."""
        extractor = self._extractor
        strengths = torch.ones(len(self._mask))

        def steer_layer(vector_index: int, states: Tensor) -> Tensor:
            return steer_states(states, vectors[vector_index], strengths, self._steered_count)

        hooks = {extractor.layers[layer]: partial(steer_layer, index) for index, layer in enumerate(layers)}
        # Indices, since a slice is not contiguous, and torch then copies a frozen output layer for every row.
        kept_indices = torch.arange(-self._steered_count, 0, device=extractor.device)
        with extractor.use_eval_mode(), activate_hooks(hooks):
            output = extractor.model(
                **self._inputs,
                cache=copy.deepcopy(self._cache),
                attention_mask=self._mask,
                logits_to_keep=kept_indices,
                use_cache=self._cache is not None,
            )
        log_probabilities = output.logits.float().log_softmax(2)
        candidate_log_probabilities = log_probabilities.gather(2, self._candidate_ids.to(log_probabilities.device))
        probabilities = self._probabilities.to(log_probabilities.device)
        loss: Tensor = -(probabilities * candidate_log_probabilities).sum() / probabilities.sum()
        return loss


def train_vectors(
    extractor: ActivationExtractor,
    layers: Sequence[int],
    prompts: Sequence[list[int]],
    completions: Sequence[Completion],
    config: SteeringConfig,
) -> Tensor:
    """Return a vector for each of `layers` that makes the model continue each of `prompts` as in `completions`."""
    batch_count = math.ceil(len(prompts) / config.batch_size)
    batches = [
        DistillationBatch(extractor, prompts[start::batch_count], completions[start::batch_count])
        for start in range(batch_count)
    ]
    vectors = torch.zeros(len(layers), extractor.hidden_size, requires_grad=True)
    optimizer = torch.optim.Adam([vectors], lr=config.learning_rate / math.sqrt(extractor.hidden_size))
    for batch in islice(cycle(batches), config.step_count):
        with torch.enable_grad():
            loss = batch.compute_loss(layers, vectors)
        # Unlike `backward`, this does not change the gradients of the model's parameters.
        vectors.grad = torch.autograd.grad(loss, vectors)[0].nan_to_num(0, 0, 0)
        optimizer.step()
    return vectors.detach()
