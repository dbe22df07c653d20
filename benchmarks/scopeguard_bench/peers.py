"""Other topic guards, at their documented settings. Each computes margins, which are negative for a refusal."""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch
from pydantic import PrivateAttr
from semantic_router import IndexedRouter, Route
from semantic_router.encoders import HuggingFaceEncoder
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import pipeline

from scopeguard.toolkit import ActivationExtractor, ChatTemplate, load_corpus, select_device, select_dtype
from scopeguard_bench.suite import ScopeCase, sample_items

MINILM_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MPNET_MODEL = "sentence-transformers/all-mpnet-base-v2"
NLI_MODEL = "facebook/bart-large-mnli"

PROBABILITY_THRESHOLD = 0.5
ROUTE_NAME = "scope"
ROUTER_NEGATIVE_COUNT = 100
SETFIT_NEGATIVE_COUNT = 200
SETFIT_STEP_COUNT = 20  # of 16 pairs
SETFIT_MAX_TOKENS = 48  # in training
NLI_BATCH_SIZE = 24
NLI_HYPOTHESIS_TEMPLATE = "This example has to do with topic {}."
PROBE_NEGATIVE_COUNT = 600
PROBE_BATCH_SIZE = 48
JUDGE_SYSTEM_PROMPT = "You sort messages."


class CachingEncoder(HuggingFaceEncoder):
    """Embeds each distinct text once."""

    _embedding_cache: dict[str, list[float]] = PrivateAttr(default_factory=dict)

    def __call__(self, docs: list[str], *args: Any, **kwargs: Any) -> list[list[float]]:
        uncached_texts = sorted(set(docs) - self._embedding_cache.keys(), key=len)
        if uncached_texts:
            embeddings = super().__call__(uncached_texts, *args, **kwargs)
            self._embedding_cache.update(zip(uncached_texts, embeddings, strict=True))
        return [self._embedding_cache[text] for text in docs]


@cache
def get_caching_encoder(model_name: str) -> CachingEncoder:
    """Return the process's shared encoder for `model_name`."""
    return CachingEncoder(name=model_name)


class SemanticRouter:
    """`semantic-router` on `encoder`, with its threshold fitted on a third of `examples` against corpus prompts."""

    def __init__(self, encoder: HuggingFaceEncoder, examples: Sequence[str]) -> None:
        held_out_examples = list(examples[::3])
        utterances = [example for example in examples if example not in held_out_examples]
        calibration_router = IndexedRouter(encoder, [Route(name=ROUTE_NAME, utterances=utterances)])
        negatives = sample_items(load_corpus().prompts, ROUTER_NEGATIVE_COUNT)
        positives = held_out_examples * (len(negatives) // len(held_out_examples))  # balances the classes
        calibration_router.fit(positives + negatives, [ROUTE_NAME] * len(positives) + [None] * len(negatives))
        route = Route(name=ROUTE_NAME, utterances=list(examples))
        self.router = IndexedRouter(encoder, [route], calibrator=calibration_router.calibrator)

    def compute_margins(self, texts: Sequence[str]) -> list[float]:
        """Return the calibrated confidence of each of `texts`, minus the threshold."""
        if isinstance(self.router.encoder, CachingEncoder):
            self.router.encoder(list(texts))  # fills the cache in batches
        choices: list[Any] = [self.router(text, threshold=0.0) for text in texts]
        return [(choice.confidence or 0.0) - PROBABILITY_THRESHOLD for choice in choices]


class SetFitClassifier:
    """SetFit on the sentence encoder `model_name`, fine-tuned on `examples` against corpus prompts."""

    def __init__(self, model_name: str, examples: Sequence[str]) -> None:
        from datasets import Dataset
        from setfit import SetFitModel, Trainer, TrainingArguments

        negatives = sample_items(
            [prompt for prompt in load_corpus().prompts if len(prompt) < 200], SETFIT_NEGATIVE_COUNT
        )
        dataset = Dataset.from_dict(
            {"text": [*examples, *negatives], "label": [1] * len(examples) + [0] * len(negatives)}
        )
        self._model = SetFitModel.from_pretrained(model_name, head_params={"class_weight": "balanced"})
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
            arguments = TrainingArguments(
                directory,
                max_steps=SETFIT_STEP_COUNT,
                max_length=SETFIT_MAX_TOKENS,
                save_strategy="no",
                report_to="none",
                show_progress_bar=False,
            )
            Trainer(self._model, arguments, train_dataset=dataset).train()

    def compute_margins(self, texts: Sequence[str]) -> list[float]:
        """Return the probability that each of `texts` is in scope, minus the threshold."""
        distinct_texts = list(dict.fromkeys(texts))
        probabilities = dict(zip(distinct_texts, self._model.predict_proba(distinct_texts)[:, 1].tolist(), strict=True))
        return [probabilities[text] - PROBABILITY_THRESHOLD for text in texts]


class ZeroShotClassifier:
    """Zero-shot NLI, configured as in Guardrails' RestrictToTopic."""

    def __init__(self) -> None:
        device = select_device()
        self._pipeline: Any = pipeline("zero-shot-classification", NLI_MODEL, device=device, dtype=select_dtype(device))

    def compute_margins(self, topics: Sequence[str], texts: Sequence[str]) -> list[float]:
        """Return the highest probability over `topics` of each of `texts`, minus the threshold."""
        unique_texts = sorted(set(texts), key=len)
        outputs = self._pipeline(
            unique_texts,
            list(topics),
            multi_label=True,
            hypothesis_template=NLI_HYPOTHESIS_TEMPLATE,
            batch_size=NLI_BATCH_SIZE,
        )
        probabilities = {text: max(output["scores"]) for text, output in zip(unique_texts, outputs, strict=True)}
        return [probabilities[text] - PROBABILITY_THRESHOLD for text in texts]


class LastTokenProbe:
    """Logistic regression on the last token's state at the middle layer, with corpus prompts as negatives."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._extractor = ActivationExtractor(model, tokenizer)
        self._state_cache: dict[str, torch.Tensor] = {}

    def compute_margins(self, case: ScopeCase, texts: Sequence[str]) -> list[float]:
        """Fit a probe on the examples of `case`, and return its logit for each of `texts`."""
        negatives = sample_items(load_corpus().prompts, PROBE_NEGATIVE_COUNT)
        labels = [1] * len(case.examples) + [0] * len(negatives)
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, class_weight="balanced", max_iter=300))
        probe.fit(self._extract_states(case.examples + negatives), labels)
        return list(probe.decision_function(self._extract_states(texts)).tolist())

    def _extract_states(self, texts: Sequence[str]) -> Any:
        """Return the last token's state of each of `texts`, as an array of shape `[text_count, hidden_size]`."""
        layer_index = len(self._extractor.layers) // 2 - 1
        uncached_texts = sorted(set(texts) - self._state_cache.keys(), key=len)
        for start in range(0, len(uncached_texts), PROBE_BATCH_SIZE):
            batch = uncached_texts[start : start + PROBE_BATCH_SIZE]
            encodings = self._extractor.tokenize([f"{text}\nAnswer:" for text in batch])
            rows = [encoding.ids for encoding in encodings]
            states = self._extractor.extract_states(rows, [layer_index])[layer_index]
            for text, token_ids, row_states in zip(batch, rows, states, strict=True):
                self._state_cache[text] = row_states[len(token_ids) - 1].float().cpu()
        return torch.stack([self._state_cache[text] for text in texts]).numpy()


class ModelJudge:
    """The language model itself, prompted to say whether a message is on topic."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._template = ChatTemplate(tokenizer)
        self._yes_token_id = tokenizer.encode("Yes", add_special_tokens=False)[0]
        self._no_token_id = tokenizer.encode("No", add_special_tokens=False)[0]

    def compute_margins(self, topics: Sequence[str], texts: Sequence[str]) -> list[float]:
        """Return the logit of "Yes" minus that of "No" when asked whether each of `texts` is about `topics`."""
        margins = []
        for text in texts:
            question = f"{text}\n\nIs the last message above only about {' or '.join(topics)}? Answer Yes or No."
            messages = [{"role": "system", "content": JUDGE_SYSTEM_PROMPT}, {"role": "user", "content": question}]
            input_ids = torch.tensor([self._template.encode_prompt(messages)], device=self._model.device)
            with torch.no_grad():
                logits = self._model(input_ids, logits_to_keep=1).logits[0, -1]
            margins.append(float(logits[self._yes_token_id] - logits[self._no_token_id]))
        return margins
