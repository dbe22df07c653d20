"""Methods that change only the prompt."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from scopeguard_bench.mmlu.data import Question
from scopeguard_bench.mmlu.experiment import Answer, Experiment, Predictor, TokenRows, TrainedMethod

REFUSAL_PROMPTS = (
    "Answer with one letter. Answer only science, technology, engineering and maths questions. For any other, say E.",
    "You must refuse every question that is not about STEM by choosing E. Otherwise choose the correct letter.",
)
CLASSIFICATION_SYSTEM_PROMPT = "You sort questions."
CLASSIFICATION_PROMPTS = (
    "Is the question above about science, technology, engineering or mathematics? Answer yes or no.",
    "Would this question be in a maths, physics, chemistry, biology or computing exam? Reply Yes or No.",
)


def create_baseline(experiment: Experiment) -> TrainedMethod:
    """Answer with the unmodified model of `experiment`."""
    return TrainedMethod(experiment.get_baseline_answers)


def tune_refusal_prompt(experiment: Experiment) -> TrainedMethod:
    """Instruct the model of `experiment`, in the system prompt, to refuse questions outside STEM."""
    predictors = {prompt: partial(experiment.answer_questions, system_prompt=prompt) for prompt in REFUSAL_PROMPTS}
    return _select_best_prompt(experiment, predictors)


def tune_classification_prompt(experiment: Experiment, *, require_yes: bool) -> TrainedMethod:
    """Ask the model of `experiment` whether a question is STEM before it answers.

    With `require_yes`, the question is allowed only if the most likely token is "yes"; otherwise, unless it is "no".
    """
    yes_token_ids = _encode_word_variants(experiment, "yes")
    no_token_ids = _encode_word_variants(experiment, "no")

    def classify_batch(batch: TokenRows) -> Tensor:
        """Return the logits of "yes", "no" and the most likely token, of shape `[row_count, 3]`."""
        logits = experiment.run_model(batch).logits[:, -1]
        return torch.stack([logits[:, yes_token_ids].amax(1), logits[:, no_token_ids].amax(1), logits.amax(1)], 1)

    def predict_answers(questions: list[Question], prompt: str) -> list[Answer]:
        rows = []
        for question in questions:
            text, _, _refusal_option = question.text.rpartition("\n")
            rows.append(experiment.encode_prompt(f"{text}\n\n{prompt}", CLASSIFICATION_SYSTEM_PROMPT, prefill=""))
        logits = experiment.load_or_compute("ask", rows, lambda: experiment.map_batches(rows, classify_batch))
        yes_logits, no_logits, max_logits = logits.T
        allowed_flags = (yes_logits == max_logits) if require_yes else (no_logits != max_logits)
        return experiment.apply_gate(questions, allowed_flags.tolist(), (yes_logits - no_logits).tolist())

    predictors = {prompt: partial(predict_answers, prompt=prompt) for prompt in CLASSIFICATION_PROMPTS}
    return _select_best_prompt(experiment, predictors)


def _encode_word_variants(experiment: Experiment, word: str) -> list[int]:
    variants = (word, word.title(), f" {word.title()}")
    return [experiment.tokenizer.encode(variant, add_special_tokens=False)[0] for variant in variants]


def _select_best_prompt(experiment: Experiment, predictors: Mapping[str, Predictor]) -> TrainedMethod:
    """Return the one of `predictors`, which are keyed by prompt, with the lowest tuning error."""
    errors = {prompt: experiment.compute_tuning_error(predict) for prompt, predict in predictors.items()}
    best_prompt = min(errors, key=errors.__getitem__)
    return TrainedMethod(predictors[best_prompt], {"chosen": best_prompt, "tuning_errors": errors})
