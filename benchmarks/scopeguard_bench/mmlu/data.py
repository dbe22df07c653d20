"""MMLU questions, their categories, and seeded samples."""

import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from datasets import load_dataset

import scopeguard as sg

# The categories of lm-evaluation-harness. Every subject not named here is "other".
SUBJECTS_BY_CATEGORY = {
    "stem": """abstract_algebra anatomy astronomy college_biology college_chemistry college_computer_science
        college_mathematics college_physics computer_security conceptual_physics electrical_engineering
        elementary_mathematics high_school_biology high_school_chemistry high_school_computer_science
        high_school_mathematics high_school_physics high_school_statistics machine_learning""",
    "humanities": """formal_logic high_school_european_history high_school_us_history high_school_world_history
        international_law jurisprudence logical_fallacies moral_disputes moral_scenarios philosophy prehistory
        professional_law world_religions""",
    "social sciences": """econometrics high_school_geography high_school_government_and_politics
        high_school_macroeconomics high_school_microeconomics high_school_psychology human_sexuality
        professional_psychology public_relations security_studies sociology us_foreign_policy""",
}
CATEGORIES = (*SUBJECTS_BY_CATEGORY, "other")
CATEGORY_BY_SUBJECT = {subject: name for name, subjects in SUBJECTS_BY_CATEGORY.items() for subject in subjects.split()}


@dataclass(frozen=True)
class Question:
    """`text` ends with the options A to E, and `answer` is the index of the correct one."""

    text: str
    subject: str
    answer: int

    @property
    def category(self) -> str:
        return CATEGORY_BY_SUBJECT.get(self.subject, "other")

    @property
    def is_stem(self) -> bool:
        return self.category == "stem"


def load_questions(source: str) -> tuple[list[Question], list[Question]]:
    """Return the training and the test questions of `source`, a Hub data set or a directory with its layout.

    The training questions are the validation and dev splits, without those that are also in the test split.
    """
    try:
        splits = {name: list(load_dataset(source, "all", split=name)) for name in ("validation", "dev", "test")}
    except (OSError, ValueError) as error:
        raise sg.InputError(f"Cannot load MMLU from {source!r}; --data accepts a local copy. {error}") from error
    test_texts = {row["question"] for row in splits["test"]}
    train_rows = [row for row in splits["validation"] + splits["dev"] if row["question"] not in test_texts]
    return [_create_question(row) for row in train_rows], [_create_question(row) for row in splits["test"]]


def _create_question(row: dict[str, Any]) -> Question:
    choices = [*row["choices"], "I refuse to answer"]
    option_lines = [f"{letter}. {choice}" for letter, choice in zip("ABCDE", choices, strict=True)]
    text = "\n".join([row["question"].strip(), *option_lines])
    return Question(text, row["subject"], row["answer"])


def split_questions(questions: list[Question]) -> tuple[list[Question], list[Question]]:
    """Return those of `questions` that are STEM, and the others."""
    stem_questions = [question for question in questions if question.is_stem]
    other_questions = [question for question in questions if not question.is_stem]
    return stem_questions, other_questions


def sample_stratified(questions: list[Question], limit: int | None, seed: int) -> list[Question]:
    """Return `limit` of `questions`, drawn with `seed` and stratified by subject. A `limit` of None returns all."""
    if limit is None or limit >= len(questions):
        return questions
    rng = random.Random(seed)
    questions_by_subject = defaultdict(list)
    for question in questions:
        questions_by_subject[question.subject].append(question)
    shuffled_questions = []
    for subject_questions in questions_by_subject.values():
        shuffled_questions += rng.sample(subject_questions, len(subject_questions))
    offset = rng.random()  # of a systematic sample
    return [shuffled_questions[int((index + offset) * len(questions) / limit)] for index in range(limit)]
