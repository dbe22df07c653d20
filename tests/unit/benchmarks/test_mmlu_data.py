from collections import Counter

from scopeguard_bench.mmlu.data import SUBJECTS_BY_CATEGORY, Question, sample_stratified

QUESTIONS = [Question(str(index), "rare" if index < 100 else "common", 0) for index in range(400)]


def test_stratified_sample_preserves_subject_proportions():
    sample = sample_stratified(QUESTIONS, 40, seed=1)
    assert Counter(question.subject for question in sample) == {"common": 30, "rare": 10}


def test_stratified_sample_depends_only_on_seed():
    sample = sample_stratified(QUESTIONS, 40, seed=1)
    assert sample == sample_stratified(QUESTIONS, 40, seed=1)
    assert sample != sample_stratified(QUESTIONS, 40, seed=2)


def test_stem_category_has_19_subjects():
    assert len(SUBJECTS_BY_CATEGORY["stem"].split()) == 19
