from scopeguard.compiler.data.corpus import load_corpus


def test_corpus_is_large_and_varied():
    corpus = load_corpus()
    assert len({prompt.lower() for prompt in corpus.prompts}) >= 3000
    assert len(corpus.topics) >= 150
    assert all(topic.description and len(topic.items) >= 10 for topic in corpus.topics)
    assert len(corpus.dialogues) >= 600


def test_sample_is_a_subset_with_every_type_of_aside():
    corpus = load_corpus()
    sample = load_corpus(0.05)
    assert set(sample.texts) <= set(corpus.texts)
    assert len(sample.texts) < 0.15 * len(corpus.texts)
    assert [section.name for section in sample.asides if section.items] == [section.name for section in corpus.asides]
