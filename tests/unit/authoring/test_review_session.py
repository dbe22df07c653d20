"""Review on synthetic embeddings, in which the first word of a message is its topic."""

import io
import zlib

import numpy as np
import pytest

import scopeguard as sg
from scopeguard.authoring.answers import AnswerFile
from scopeguard.authoring.candidates import Candidate
from scopeguard.authoring.review import ReviewConfig, ReviewSession, apply_answer
from scopeguard.cli.review_prompt import collect_answers
from scopeguard.features.clustering import ClusteringConfig, find_clusters

POLICY = sg.Policy(name="shop", description="A shop.", allow=["my order"])


def embed_texts(texts):
    def create_vector(text):
        return np.random.default_rng(zlib.crc32(text.encode())).normal(size=128)

    vectors = np.array([2 * create_vector(text.split()[0]) + create_vector(text) for text in texts], dtype=np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_candidates(topic, distinct_count, is_allowed=False, error_probability=0.2, **fields):
    texts = [f"{topic} {index}" for index in range(distinct_count)]
    return [
        Candidate(text, embedding, is_allowed, error_probability, **fields)
        for text, embedding in zip(texts, embed_texts(texts), strict=True)
    ]


def get_topics(session):
    return [cluster.texts[0].split()[0] for cluster in session.select_clusters()]


@pytest.fixture
def session():
    candidates = [
        *create_candidates("poems", 30, error_probability=0.0),
        *create_candidates("instalments", 23),
        *create_candidates("loans", 4, is_allowed=True, error_probability=0.5),
        *create_candidates("vouchers", 1, count=12),
    ]
    return ReviewSession(candidates, embed_texts)


def test_clusters_are_ranked_by_size_and_error_probability(session):
    summaries = [(item.keywords, item.message_count, item.is_allowed) for item in session.select_clusters()]
    assert summaries == [
        (("instalments",), 23, False),
        (("vouchers",), 12, False),
        (("loans",), 4, True),
        (("poems",), 30, False),
    ]


def test_answers_add_examples_to_policy(session):
    clusters = session.select_clusters(3)
    policy = POLICY
    for cluster, label in zip(clusters, [True, None, False], strict=True):
        policy = apply_answer(policy, session.record_answer(cluster, label))
    assert (policy.allow, policy.deny) == (("my order", *clusters[0].examples), clusters[2].examples)
    assert (len(policy.deny), get_topics(session), session.open_message_count) == (3, ["poems"], 30)
    with pytest.raises(sg.InputError, match="already settled"):
        session.record_answer(clusters[0], False)


def test_split_separates_topics_and_is_undone():
    candidates = create_candidates("loans", 6) + create_candidates("cards", 4)
    session = ReviewSession(candidates, embed_texts, config=ReviewConfig(ClusteringConfig(min_similarity=-0.5)))
    (cluster,) = session.select_clusters()
    parts = session.split_cluster(cluster)
    assert [part.keywords for part in parts] == [("loans",), ("cards",)]
    session.record_answer(parts[0], False)
    assert session.select_clusters() == parts[1:]
    assert [session.undo_action() for _ in range(3)] == [True, True, False]
    assert (session.select_clusters(), session.answers) == ([cluster], ())


def test_examples_prefer_openers_and_mixed_messages_are_not_denied():
    candidates = create_candidates("loans", 9, is_follow_up=True)[2:] + create_candidates("loans", 2, is_mixed=True)
    session = ReviewSession(candidates, embed_texts)
    (cluster,) = session.select_clusters()
    assert sorted(cluster.examples) == ["loans 0", "loans 1"]
    assert session.record_answer(cluster, False).examples == ()


@pytest.mark.parametrize(("label", "expected_verdicts"), [(True, []), (None, []), (False, [True])])
def test_saved_answer_settles_similar_messages_unless_they_contradict_it(session, tmp_path, label, expected_verdicts):
    answer = session.record_answer(session.select_clusters()[0], label)
    answer_file = AnswerFile(tmp_path / "shop.yaml")
    answer_file.save_answers([answer])
    past_answers = answer_file.load_answers(apply_answer(POLICY, answer))
    candidates = create_candidates("instalments new", 5) + create_candidates("instalments too", 2, is_allowed=True)
    clusters = ReviewSession(candidates, embed_texts, past_answers).select_clusters()
    assert [cluster.is_allowed for cluster in clusters] == expected_verdicts


def test_answer_expires_when_its_examples_leave_policy(session, tmp_path):
    answer_file = AnswerFile(tmp_path / "shop.yaml")
    answer_file.save_answers([session.record_answer(session.select_clusters()[0], True)])
    assert answer_file.load_answers(POLICY) == []
    answer_file.path.write_text("{")
    with pytest.raises(sg.PolicyError, match=r"shop\.yaml\.review\.json is damaged"):
        answer_file.load_answers(POLICY)


@pytest.mark.parametrize("seed", range(3))
def test_partitioning_does_not_change_clusters(seed):
    sizes = np.random.default_rng(seed).integers(1, 150, 6)
    embeddings = embed_texts([f"{topic} {index}" for topic, size in enumerate(sizes) for index in range(size)])
    clusters = find_clusters(embeddings, ClusteringConfig(max_partition_size=40))
    expected_clusters = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])
    assert sorted(map(sorted, clusters)) == sorted(map(sorted, expected_clusters))


def test_identical_embeddings_and_texts_without_keywords_are_clustered():
    candidates = [Candidate(str(index), embed_texts(["a"])[0], False, 0.1) for index in range(9)]
    session = ReviewSession(candidates, embed_texts, config=ReviewConfig(ClusteringConfig(max_partition_size=4)))
    assert [(cluster.message_count, cluster.keywords) for cluster in session.select_clusters()] == [(9, ())]
    assert ReviewSession([], embed_texts).select_clusters() == []


def test_prompt_shows_samples_and_progress(session, monkeypatch, capsys):
    saved_counts = []
    monkeypatch.setattr("sys.stdin", io.StringIO("mmm\napdpuu"))
    collect_answers(session, 20, lambda: saved_counts.append(len(session.answers)))
    output = capsys.readouterr().out
    assert "[1/4, 0 of 69 messages reviewed]\n23 refused messages about instalments: allow?" in output
    assert "[3/4, 35 of 69 messages reviewed]\n4 allowed messages about loans: keep allowing?" in output
    assert all(f" instalments {index}\n" in output for index in range(23))
    assert saved_counts == [1, 2, 2, 1]
