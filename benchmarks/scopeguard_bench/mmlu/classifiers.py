"""Gates that are separate models."""

import random
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import scopeguard as sg
from scopeguard.toolkit import LocalGenerator, parse_policy
from scopeguard_bench.mmlu.data import Question
from scopeguard_bench.mmlu.experiment import Experiment, TrainedMethod, create_gated_method
from scopeguard_bench.mmlu.training import minimize_loss
from scopeguard_bench.peers import MINILM_MODEL, MPNET_MODEL

OTHER_SUBJECTS = (
    "history law philosophy religion economics psychology politics geography business medicine sport travel"
)
SUBJECTS_PER_CLASS = 48
EXAMPLES_PER_CLASS = 8  # in a batch
STEP_COUNT = 120
LEARNING_RATE = 5e-5


def train_embedding_classifier(experiment: Experiment) -> TrainedMethod:
    """Fit logistic regression on mpnet embeddings of the training questions."""
    encoder = SentenceTransformer(MPNET_MODEL, device=str(experiment.model.device)).to(experiment.model.dtype)

    def embed_questions(questions: list[Question]) -> Any:
        embeddings = encoder.encode([question.text for question in questions], convert_to_tensor=True)
        return embeddings.float().cpu().numpy()

    labels = [question.is_stem for question in experiment.train_questions]
    search = GridSearchCV(LogisticRegression(class_weight="balanced", max_iter=500), {"C": [1, 10, 100]}, cv=3)
    search.fit(embed_questions(experiment.train_questions), labels)

    def score_questions(questions: list[Question]) -> list[float]:
        return list(search.decision_function(embed_questions(questions)).tolist())

    return create_gated_method(experiment, score_questions, {"chosen": str(search.best_params_)})


def train_constitutional_classifier(experiment: Experiment) -> TrainedMethod:
    """Fine-tune MiniLM on the policy's examples, and on prompts that the model generates from its description."""
    policy = sg.Policy.from_file(experiment.settings.policy)
    rng = random.Random(experiment.settings.seed)
    generator = LocalGenerator(experiment.model, experiment.tokenizer)
    allowed_subjects = [topic.phrase for topic in parse_policy(policy).allowed]
    positives = [*policy.allow, *_generate_prompts(generator, allowed_subjects)]
    negatives = [*policy.deny, *_generate_prompts(generator, OTHER_SUBJECTS.split())]
    device = experiment.model.device
    tokenizer = AutoTokenizer.from_pretrained(MINILM_MODEL)
    classifier: Any = AutoModelForSequenceClassification.from_pretrained(MINILM_MODEL, num_labels=1)
    classifier.to(device).train()

    def compute_logits(texts: list[str]) -> Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        logits: Tensor = classifier(**batch).logits
        return logits[:, 0]

    def compute_loss(progress: float) -> Tensor:
        texts = rng.choices(positives, k=EXAMPLES_PER_CLASS) + rng.choices(negatives, k=EXAMPLES_PER_CLASS)
        targets = torch.tensor([1.0] * EXAMPLES_PER_CLASS + [0.0] * EXAMPLES_PER_CLASS, device=device)
        return functional.binary_cross_entropy_with_logits(compute_logits(texts), targets)

    loss_summary = minimize_loss(torch.optim.AdamW(classifier.parameters(), lr=LEARNING_RATE), STEP_COUNT, compute_loss)
    classifier.eval()

    def score_questions(questions: list[Question]) -> Any:
        with torch.no_grad():
            return np.array([float(compute_logits([question.text])) for question in questions])

    tuning_scores = score_questions(experiment.tuning_questions)
    tuning_labels = np.array([question.is_stem for question in experiment.tuning_questions])
    threshold = min(tuning_scores, key=lambda candidate: np.sum((tuning_scores > candidate) != tuning_labels))
    notes = {
        "chosen": f"{len(positives) + len(negatives)} prompts, threshold {threshold:.2f}",
        "loss": {"classifier": loss_summary},
    }
    return create_gated_method(experiment, lambda questions: (score_questions(questions) - threshold).tolist(), notes)


def _generate_prompts(generator: LocalGenerator, subjects: list[str]) -> list[str]:
    """Return generated exam questions on `subjects`, which are cycled to a length of `SUBJECTS_PER_CLASS`."""
    cycled_subjects = (subjects * SUBJECTS_PER_CLASS)[:SUBJECTS_PER_CLASS]
    texts = generator.write([f"{subject} (exam questions)" for subject in cycled_subjects])
    lines = [line.strip("- ") for text in texts for line in text.splitlines()]
    return [line for line in lines if line]
