import pytest
from scopeguard_bench.clauses import DATA_PATHS, SystemPrompt, format_results, read_system_prompts, score_clauses

from scopeguard.compiler.data.clauses.examples import SamplingConfig, load_passages, parse_passage


def create_prompt(text, *labelled_texts):
    clauses = [{"text": clause_text, "label": label} for clause_text, label in labelled_texts]
    return SystemPrompt(name="test", text=text, clauses=clauses)


def test_fact_is_correct_for_conduct_and_an_inversion_for_an_exclusion():
    prompt = create_prompt("aa bb aa cc", ("aa", "allowed"), ("bb", "conduct"), ("aa", "excluded"), ("cc", "excluded"))
    results = score_clauses(prompt, [(0, 2, "allowed"), (3, 5, "fact"), (6, 8, "fact"), (9, 11, "uncertain")])
    assert [result.is_correct for result in results] == [True, True, False, False]
    assert "| Exclusions read as allowed or as a fact | 1 of 2 |" in format_results(results)


def test_clause_that_is_not_in_the_text_is_an_error():
    with pytest.raises(ValueError, match="'bb' does not occur"):
        score_clauses(create_prompt("aa", ("bb", "allowed")), [])


@pytest.mark.parametrize("name", ["development", "held-out"])
def test_packaged_clauses_occur_in_their_prompts_and_are_not_training_text(name):
    results = [result for prompt in read_system_prompts(DATA_PATHS[name]) for result in score_clauses(prompt, [])]
    assert len(results) >= 200
    passages = [passage for section in load_passages(SamplingConfig()).values() for passage in section]
    training_sentences = {sentence.words for passage in passages for sentence in passage if len(sentence.words) > 8}
    assert training_sentences.isdisjoint(
        sentence.words for result in results for sentence in parse_passage(result.text)
    )
