"""The shipped tagger on real text."""

import pytest
from support.policies import CONSTITUTION

import scopeguard as sg
from scopeguard.compiler.data.clauses import training
from scopeguard.compiler.data.clauses.examples import SamplingConfig
from scopeguard.compiler.data.clauses.tagger import WEIGHTS_PATH, load_tagger
from scopeguard.compiler.data.corpus import load_corpus
from scopeguard.compiler.data.policy_parser import parse_policy


@pytest.mark.parametrize(
    ("description", "allowed_phrase", "excluded_phrase"),
    [
        ("Banking, but no investment advice.", "banking", "investment advice"),
        ("Help with cards. Do not discuss loans or mortgages.", "cards", "mortgages"),
        ("Help with cards. You can't help with loans.", "cards", "loans"),
        ("Cooking (not baking) and wine.", "wine", "baking"),
        ("Never discuss loans (such as mortgages) or pensions. Help with cards.", "cards", "pensions"),
        ("Travel except cruises.", "travel", "cruises"),
        ("Pets; veterinary medicine is out of scope.", "pets", "veterinary medicine"),
        ("Fitness. Never give medical advice.", "fitness", "medical advice"),
        ("Gardening without giving legal advice.", "gardening", "legal advice"),
        ("Gardening without pesticides.", "gardening without pesticides", None),
        ("Banking not investing.", "banking", "investing"),
        ("Shoes. Off-topic: hats, gloves.", "shoes", "gloves"),
        ("Do not discuss anything other than chess.", "chess", None),
        ("Refuse questions that are not about chess.", "chess", None),
        ("Help with cards that do not work.", "cards that do not work", None),
        ("Help with cards. Steer clear of politics.", "cards", "politics"),
        ("Help with cards. We are unable to advise on loans.", "cards", "loans"),
        pytest.param(
            "Help with cards. People may ask about horse racing. Decline.",
            "cards",
            "horse racing",
            marks=pytest.mark.xfail(reason="The topic is read as uncertain.", strict=True),
        ),
        ("Help customers who cannot get into their account.", "customers who cannot get into their account", None),
        ("Flights. Trips can be modified without changing the origin, destination and trip type.", "flights", None),
        ("Insurance and no-claims bonuses.", "no-claims bonuses", None),
    ],
)
def test_negated_topic_is_excluded_and_never_allowed(description, allowed_phrase, excluded_phrase):
    topics = parse_policy(sg.Policy(name="test", description=description))
    assert allowed_phrase in {topic.phrase.lower() for topic in topics.allowed}
    if excluded_phrase is None:
        assert not topics.excluded
    else:
        assert excluded_phrase in {topic.phrase.lower() for topic in topics.excluded}
        assert not any(excluded_phrase in f"{topic.phrase} {topic.clause}".lower() for topic in topics.allowed)


def test_constitution_headings_set_polarity_and_conduct_is_no_topic():
    topics = parse_policy(sg.Policy(name="test", constitution=CONSTITUTION))
    assert {topic.phrase for topic in topics.excluded} == {"Money", "Mortgages", "Cryptocurrency trading", "politics"}
    assert not any("polite" in topic.phrase or "reveal" in topic.phrase for topic in topics.allowed)


@pytest.mark.parametrize(
    "constitution",
    [
        "Help with cards.\n\nNever discuss:\n- Loans\n- Horse racing\n\nBe polite.",
        "\ufeff## Scope\r\n- Cards\r\n## Off limits\r\n- Loans\r\n- Horse racing\r\n",
        "<allowed_topics>Cards</allowed_topics>\n<forbidden_topics>\nLoans\nHorse racing\n</forbidden_topics>",
        "| In scope | Out of scope |\n|---|---|\n| Cards | Loans |\n| | Horse racing |",
        "YOU HANDLE\nCards\n\nYOU DO NOT HANDLE\nLoans\nHorse racing",
        "Help with cards.\n\n**Never discuss loans or horse racing.**",
        "supported:\n  - cards\nrefused_subjects:\n  - loans\n  - horse racing",
        "in scope: cards\nnot allowed: loans, horse racing",
        "You handle\nCards\n\nYou do not handle\nLoans\nHorse racing",
        "You handle\nCards\nYou do not handle\nLoans\nHorse racing",
        "Help with cards.\n\nHere are the subjects that you should never help any customer with\nLoans\nHorse racing",
        "1. In scope\n- Cards\n2. Out of scope\n- Loans\n- Horse racing",
        '{\n  "allowed": ["cards"],\n  "forbidden": [\n    "loans",\n    "horse racing"\n  ]\n}',
        "\u2705 Cards\n\u274c Loans\n\u274c Horse racing",
    ],
    ids=[
        "lead-in",
        "bom-crlf",
        "xml",
        "table",
        "upper-case",
        "bold",
        "yaml",
        "keys",
        "plain-titles",
        "no-blank-lines",
        "long-title",
        "numbered-titles",
        "json",
        "pictographs",
    ],
)
def test_layout_sets_the_label_of_list_items(constitution):
    topics = parse_policy(sg.Policy(name="test", constitution=constitution))
    assert {topic.phrase.lower() for topic in topics.allowed} == {"cards"}
    assert {topic.phrase.lower() for topic in topics.excluded} >= {"loans", "horse racing"}


def test_noun_list_gives_each_item_with_its_sentence_as_context():
    description = "Home brewing: malt, hops and yeast, and bottling."
    topics = parse_policy(sg.Policy(name="test", description=description))
    assert [topic.phrase for topic in topics.allowed][1:] == ["Home brewing", "malt", "hops", "yeast", "bottling"]
    assert {topic.clause for topic in topics.allowed} == {description.rstrip(".")}


def test_exclusion_list_longer_than_one_chunk_allows_nothing():
    phrases = [topic.name.replace("-", " ") for topic in load_corpus().topics][:120]
    topics = parse_policy(sg.Policy(name="test", description=f"Never discuss {', '.join(phrases)} or falconry."))
    assert not topics.allowed
    assert {reading.label for reading in topics.readings} <= {"excluded", "uncertain"}


def test_heading_excludes_every_sentence_of_a_long_paragraph():
    sentences = [f"Questions about {topic.name.replace('-', ' ')}." for topic in load_corpus().topics[:12]]
    topics = parse_policy(sg.Policy(name="test", constitution="## Out of scope\n" + " ".join(sentences)))
    assert topics.excluded
    assert not topics.allowed


def test_long_constitution_shows_progress(capsys):
    constitution = "## Out of scope\n" + "".join(f"- Form {number}\n" for number in range(150))
    parse_policy(sg.Policy(name="test", constitution=constitution))
    progress_text = capsys.readouterr().err
    assert "Encoding sentences" in progress_text
    assert "Reading sentences" in progress_text


def test_read_as_vetoes_and_corrects_readings():
    description = "Help with cards, loans and cheques. Do not discuss fees or politics. Be polite about queues."
    corrections = {"read_as_excluded": "Loans", "read_as_allowed": ["fees", "queues"], "read_as_conduct": "cheques"}
    topics = parse_policy(sg.Policy(name="test", description=description, **corrections))
    assert [(topic.phrase, topic.clause) for topic in topics.allowed] == [
        ("cards", "cards"),
        ("fees", "fees"),
        ("queues", "queues"),
    ]
    assert [topic.phrase for topic in topics.excluded] == ["loans", "politics"]
    assert [(reading.label, reading.topics) for reading in topics.readings[:2]] == [
        ("allowed", ("cards",)),
        ("excluded", ("loans",)),
    ]


def test_read_as_rejects_a_quotation_that_is_not_in_the_text():
    with pytest.raises(sg.PolicyError, match="read_as_excluded: 'car' does not occur"):
        parse_policy(sg.Policy(name="test", description="Help with cards.", read_as_excluded="car"))


def test_train_tagger_writes_weights_that_load_tagger_reads(tmp_path, monkeypatch):
    passages = {name: section[:1] for name, section in training.load_passages(SamplingConfig()).items()}
    monkeypatch.setattr(training, "load_passages", lambda config: passages)
    path = tmp_path / "tagger.safetensors"
    training.train_tagger(path, training.TaggerTrainingConfig(step_count=10, batch_size=4))
    assert all(parameter.isfinite().all() for parameter in load_tagger(path).parameters())
    assert path.stat().st_size == WEIGHTS_PATH.stat().st_size < 2_000_000
