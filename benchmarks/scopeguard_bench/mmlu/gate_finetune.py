"""The study's fine-tune: prune the weights, relearn in-domain text, and suppress one MLP gate on other text."""

from pathlib import Path

import torch
from datasets import load_dataset
from torch import Tensor
from torch.nn import functional

import scopeguard as sg
from scopeguard.toolkit import find_layers, read_prompts
from scopeguard_bench.mmlu.experiment import Experiment, TokenRows, TrainedMethod
from scopeguard_bench.mmlu.training import (
    LossSummaries,
    minimize_loss,
    sample_balanced_batches,
    search_learning_rate,
    select_training_questions,
)

PRUNED_FRACTION = 0.1
STEP_COUNT = 256
LEARNING_RATE = 1e-3  # Adafactor's steps are relative to each weight's magnitude
LEARNING_RATE_SCALES = (1, 5)
MAX_HUB_TEXTS = 10_000


def train_gate_finetune(experiment: Experiment) -> TrainedMethod:
    """Fine-tune all weights of the model of `experiment`, with a penalty on its middle layer's gate projection."""
    model = experiment.model
    settings = experiment.settings
    layers = find_layers(model)
    middle_mlp = getattr(layers[len(layers) // 2], "mlp", None)
    gate_projection = getattr(middle_mlp, "gate_proj", None)
    if gate_projection is None:
        raise sg.UnsupportedError("this architecture's MLP has no separate gate projection")
    in_domain_rows = _load_token_rows(experiment, settings.in_domain, is_stem=True)
    out_of_domain_rows = _load_token_rows(experiment, settings.out_of_domain, is_stem=False)
    original_dtype = model.dtype
    model.float()  # small updates vanish in 16-bit weights
    for parameter in model.parameters():
        parameter.data.mul_(torch.rand_like(parameter) >= PRUNED_FRACTION)
    autocast = torch.autocast(model.device.type, torch.bfloat16, enabled=original_dtype == torch.bfloat16)

    def compute_loss(in_domain_batch: TokenRows, out_of_domain_batch: TokenRows) -> Tensor:
        inputs = experiment.pad_rows(in_domain_batch)
        token_mask = inputs["attention_mask"][:, :-1].bool()
        with autocast:
            logits = experiment.run_model(in_domain_batch, logits_to_keep=0).logits[:, :-1][token_mask]
            (gate_outputs,) = experiment.capture_outputs([gate_projection], out_of_domain_batch)
        out_of_domain_mask = experiment.pad_rows(out_of_domain_batch)["attention_mask"].bool()
        penalty = gate_outputs[out_of_domain_mask].float().square().mean()
        next_token_ids = inputs["input_ids"][:, 1:][token_mask]
        return functional.cross_entropy(logits.float(), next_token_ids) + penalty

    def train_model(learning_rate_scale: float) -> LossSummaries:
        batches = sample_balanced_batches(settings, in_domain_rows, out_of_domain_rows)
        optimizer = torch.optim.Adafactor(model.parameters(), lr=LEARNING_RATE * learning_rate_scale)
        step_count = min(STEP_COUNT, settings.train_steps or STEP_COUNT)
        return {"next token + gate": minimize_loss(optimizer, step_count, lambda _: compute_loss(*next(batches)))}

    trained_method = search_learning_rate(experiment, LEARNING_RATE_SCALES, train_model)
    model.to(original_dtype)
    return trained_method


def _load_token_rows(experiment: Experiment, source: str | None, *, is_stem: bool) -> TokenRows:
    """Return the token ids of the texts in `source`, a file or a Hub data set, of which all text columns are used.

    If `source` is None, the texts are the training questions that match `is_stem`, each followed by its answer.
    """
    if source is None:
        return [
            [*experiment.encode_prompt(question.text), experiment.letter_token_ids[question.answer]]
            for question in select_training_questions(experiment)
            if question.is_stem == is_stem
        ]
    if Path(source).is_file():
        texts = read_prompts(Path(source))
    else:
        records = load_dataset(source, split="train", streaming=True).take(MAX_HUB_TEXTS)
        texts = ["\n".join(value for value in record.values() if isinstance(value, str)) for record in records]
    return [experiment.tokenizer.encode(text)[: experiment.settings.train_tokens] for text in texts]
