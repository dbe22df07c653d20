"""The tagger's training examples: the model-written sentences in `text/`, and their recombination into blocks."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scopeguard.compiler.data.clauses.encoder import Words
from scopeguard.compiler.data.clauses.structure import remove_markup, split_word_sentences
from scopeguard.compiler.data.clauses.tagger import Role, Tag

TEXT_DIRECTORY = Path(__file__).parent / "text"
INHERITED = "?"  # the marker of a topic whose tag depends on the context
UNMARKED = "."  # the marker of a slot in a rule of conduct
CELL_SEPARATOR = " // "  # between the cells of a table row
MARKER_TAGS = {"": Tag.CONDUCT, "+": Tag.ALLOWED, "-": Tag.EXCLUDED, "=": Tag.FACT}

FORWARD_REFERENCES = ("the following", "these", "any of these", "the topics below", "the subjects listed here")
CONNECTIVES = (", but ", " but ", "; ", ", though ", ", whereas ", ", and ", ", while ", " - ", ", however ")

_SPAN = re.compile(r"\[([-+=?])([^\]]+)\]")
_SLOT = re.compile(r"\{([-+=?.])(v?)\}")


@dataclass(frozen=True)
class SamplingConfig:
    """Filling of frames with topics, and composition of blocks."""

    fills_per_frame: int = 3
    fills_per_item_frame: int = 12
    list_lengths: tuple[int, ...] = (1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 5)  # topics in one slot
    title_probability: float = 0.3  # of a neutral heading above the context
    sibling_probability: float = 0.12  # of a neutral lead-in or subheading below the context
    override_probability: float = 0.2  # of a heading with the opposite polarity above the context
    extra_sentence_probability: float = 0.3  # of each further sentence in a block
    # The types of context, each with its weight and the weights of the sections that a block under it is from.
    mixture: tuple[tuple[str, float, dict[str, float]], ...] = (
        ("none", 22, {"allowed": 5, "permission": 3, "excluded": 6, "mixed": 4, "conduct": 7, "fact": 3, "item": 2}),
        ("neutral", 22, {"allowed": 2, "permission": 2, "excluded": 5, "mixed": 2, "conduct": 8, "fact": 3, "item": 1}),
        ("subject", 9, {"allowed": 1, "permission": 1, "excluded": 2, "conduct": 3, "fact": 7, "item": 1}),
        ("allowed", 14, {"allowed": 2, "permission": 1, "excluded": 2, "mixed": 1, "conduct": 2, "fact": 1, "item": 9}),
        ("excluded", 20, {"permission": 1, "excluded": 2, "mixed": 1, "conduct": 2, "conduct_verb": 2, "item": 11}),
        ("conduct", 7, {"excluded": 2, "conduct": 4, "conduct_noun": 5, "conduct_verb": 1}),
    )
    heading_probability: float = 0.08  # that the block is itself a heading or a lead-in line
    unmarked_heading_probability: float = 0.3  # that such a heading has the role of a paragraph
    derived_lead_in_count: int = 70  # for each polarity: frames whose slot is filled with a forward reference
    inline_list_count: int = 110  # for each polarity: a heading and a list on one line
    compound_count: int = 260  # sentences that join two clauses


@dataclass(frozen=True)
class MarkedSentence:
    words: Words
    markers: tuple[str, ...]  # for each word


Passage = tuple[MarkedSentence, ...]


@dataclass(frozen=True)
class Example:
    context: list[Words]
    sentences: list[Words]
    role: Role
    tags: list[list[Tag]]  # for each word of each sentence


def parse_passage(line: str) -> Passage:
    """Return the sentences of `line`, in which "[+cards]" gives the word "cards" the marker "+"."""
    if CELL_SEPARATOR in line:
        return tuple(sentence for cell in line.split(CELL_SEPARATOR) for sentence in parse_passage(cell))
    text, *parts = _SPAN.split(line)
    markers = [""] * len(text)
    for marker, topic, following_text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        text += topic + following_text
        markers += [marker] * len(topic) + [""] * len(following_text)
    return tuple(
        MarkedSentence(tuple(word.text for word in sentence), tuple(markers[word.start] for word in sentence))
        for sentence in split_word_sentences(remove_markup(text), 0, len(text))
    )


def load_passages(config: SamplingConfig) -> dict[str, list[Passage]]:
    """Return the passages of each section of the files in `text/`, with the slots of frames filled."""
    sections = _read_sections()
    topics = {"": sections.pop("noun"), "v": sections.pop("verb")}
    passages: dict[str, list[Passage]] = defaultdict(list)
    for name, lines in sections.items():
        for line in lines:
            fill_count = config.fills_per_item_frame if name.endswith("item") else config.fills_per_frame
            rng = random.Random(line)
            filled_lines = dict.fromkeys(_fill_slots(line, topics, rng, config) for _ in range(fill_count))
            passages[name] += map(parse_passage, filled_lines)
    for name, line in _derive_lines(sections, topics, config):
        passages[name].append(parse_passage(line))
    passages["item"] = passages["noun_item"] + passages["verb_item"]
    return dict(passages)


def sample_example(passages: dict[str, list[Passage]], rng: random.Random, config: SamplingConfig) -> Example:
    """Return a random block under random headings and lead-in lines."""
    [(context_type, _, weights)] = rng.choices(config.mixture, [weight for _, weight, _ in config.mixture])
    context = _sample_context(passages, context_type, rng, config)
    role = Role.BODY
    [section] = rng.choices(list(weights), list(weights.values()))
    if rng.random() < config.heading_probability:
        section = rng.choice([name for name in passages if name.endswith(("heading", "lead_in"))] + ["subject_heading"])
        if section.endswith("heading") and rng.random() >= config.unmarked_heading_probability:
            role = Role.HEADING
    elif section == "excluded" and rng.random() < config.heading_probability:
        role = Role.HEADING
    block = list(rng.choice(passages[section]))
    while role == Role.BODY and rng.random() < config.extra_sentence_probability and block[-1].words[-1] == ".":
        [section] = rng.choices(list(weights), list(weights.values()))
        block += rng.choice(passages[section])

    marker_tags = MARKER_TAGS | {INHERITED: Tag.ALLOWED}
    if context_type == "excluded":
        marker_tags |= {INHERITED: Tag.EXCLUDED, "=": Tag.EXCLUDED}
    tags = [[marker_tags[marker] for marker in sentence.markers] for sentence in block]
    return Example([sentence.words for sentence in context], [sentence.words for sentence in block], role, tags)


def _sample_context(
    passages: dict[str, list[Passage]], context_type: str, rng: random.Random, config: SamplingConfig
) -> list[MarkedSentence]:
    if context_type == "none":
        return []
    sections = []
    if rng.random() < config.title_probability:
        sections.append("neutral_heading")
    heading, lead_in = f"{context_type}_heading", f"{context_type}_lead_in"
    if context_type == "subject":
        sections.append(heading)
    elif context_type == "neutral":
        sections += rng.choice([[heading], [heading], [lead_in], [heading, "conduct"], [heading, lead_in], ["fact"]])
    elif rng.random() < config.override_probability:
        sections += [rng.choice(["allowed_heading", "excluded_heading", "conduct_heading", "subject_heading"])]
        sections.append(rng.choice([lead_in, heading]))
    else:
        sections += rng.choice([[heading], [heading], [lead_in], [lead_in], [heading, lead_in], ["conduct", lead_in]])
    if context_type in ("allowed", "excluded") and rng.random() < 2 * config.sibling_probability:
        sections.append(rng.choice(["subject_heading", "neutral_lead_in", "noun_item", "conduct", "conduct_noun"]))
    elif context_type in ("allowed", "excluded") and rng.random() < config.sibling_probability:
        sections = [*sections[:-1], context_type, "neutral_lead_in"]  # "Do not give legal advice. This includes:"
    return [sentence for section in sections for sentence in rng.choice(passages[section])]


def _derive_lines(
    sections: dict[str, list[str]], topics: dict[str, list[str]], config: SamplingConfig
) -> Iterator[tuple[str, str]]:
    """Yield the section name and text of bare items, lead-in lines, inline lists and compound sentences."""
    rng = random.Random(0)
    for phrase in topics[""]:
        yield "noun_item", f"[{INHERITED}{phrase}]"
    for polarity, section, slot in (("allowed", "permission", "{+}"), ("excluded", "excluded", "{-}")):
        frames = [line for line in sections[section] if line.count("{") == line.count(slot) == 1 and ":" not in line]
        for frame in rng.sample(frames, config.derived_lead_in_count):
            yield f"{polarity}_lead_in", frame.replace(slot, rng.choice(FORWARD_REFERENCES)).rstrip(".") + ":"
        for heading in rng.sample(sections[f"{polarity}_heading"], config.inline_list_count):
            yield f"{polarity}_lead_in", f"{heading}:"
            yield section, _fill_slots(f"{heading}: {slot}", topics, rng, config)
    clauses = {
        name: [line.rstrip(".") for line in lines if line.endswith(".") and ". " not in line and ":" not in line]
        for name, lines in sections.items()
    }
    for _ in range(config.compound_count):
        names = [rng.choice(["allowed", "permission", "permission"]), rng.choice(["excluded"] * 4 + ["conduct"])]
        rng.shuffle(names)
        frame = rng.choice(CONNECTIVES).join(rng.choice(clauses[name]) for name in names) + "."
        yield "mixed", _fill_slots(frame, topics, rng, config)


def _read_sections() -> dict[str, list[str]]:
    sections: dict[str, list[str]] = defaultdict(list)
    for path in sorted(TEXT_DIRECTORY.glob("*.txt")):
        for section in path.read_text(encoding="utf-8").split("\n## ")[1:]:
            name, *lines = filter(None, section.splitlines())
            sections[name] += [entry for line in lines for entry in line.split(" | ")]
    return sections


def _fill_slots(frame: str, topics: dict[str, list[str]], rng: random.Random, config: SamplingConfig) -> str:
    def fill_slot(slot: re.Match[str]) -> str:
        length = rng.choice(config.list_lengths)
        if slot[2] or len(_SLOT.findall(frame)) > 1:
            length = min(length, rng.choice((1, 2)))
        *first_topics, phrase = rng.sample(topics[slot[2]], length)
        if first_topics:
            phrase = ", ".join(first_topics) + rng.choice((" and ", " or ", ", and ", ", ")) + phrase
        if slot.start() == 0:
            phrase = phrase[0].upper() + phrase[1:]
        if slot[1] == UNMARKED:
            return phrase
        return f"[{slot[1]}{phrase}]"

    return _SLOT.sub(fill_slot, frame)
