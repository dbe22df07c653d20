"""The multilingual corpus: model-written text in each supported language, and a sample of the English corpus.

Each file in `data/` is named after an ISO 639-1 code, and maps the values of `TextType` to texts.
"""

import json
from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from scopeguard.compiler.data.corpus import load_corpus
from scopeguard.models.loading import select_device
from scopeguard.models.sentence_encoder import load_sentence_encoder
from scopeguard.text.languages import ENGLISH
from scopeguard.text.segmentation import normalize_message, segment_message

DATA_DIRECTORY = Path(__file__).parent / "data"
SUPPORTED_LANGUAGES = tuple(sorted(path.stem for path in DATA_DIRECTORY.glob("*.json") if path.stem != ENGLISH))
FOREIGN_TOPIC = "other-languages"  # the one topic of the English corpus that is not English


class TextType(StrEnum):
    REQUEST = "requests"
    REPLY = "replies"
    # The other types have no topic.
    SOCIAL = "social"
    ANSWER = "answers"
    FOLLOW_UP = "follow_ups"
    ASSISTANT_ASIDE = "assistant_asides"


ENGLISH_ASIDE_SECTIONS = {
    TextType.SOCIAL: ("greeting", "thanks", "goodbye", "anger", "capabilities", "handoff", "vague", "courtesy"),
    TextType.ANSWER: ("yes-no", "identifier", "signature"),
    TextType.FOLLOW_UP: ("follow-up",),
}


class CorpusRow(NamedTuple):
    source_text: str
    text: str  # normalized, as the encoder gets it at inference
    language: str
    text_type: TextType

    @property
    def has_topic(self) -> bool:
        return self.text_type in (TextType.REQUEST, TextType.REPLY)

    @property
    def is_one_sentence(self) -> bool:
        return len(segment_message(self.source_text)) == 1


@cache
def load_rows(prompt_stride: int) -> tuple[CorpusRow, ...]:
    """Return distinct rows: those of every language file, then the corpus's with one in `prompt_stride` prompts."""
    corpus = load_corpus()
    english_texts = {
        TextType.REQUEST: list_english_prompts()[::prompt_stride],
        **{text_type: corpus.get_asides(*sections) for text_type, sections in ENGLISH_ASIDE_SECTIONS.items()},
    }
    rows = [row for language in (*SUPPORTED_LANGUAGES, ENGLISH) for row in read_rows(language)]
    rows += _create_rows(ENGLISH, english_texts)
    distinct_rows: dict[str, CorpusRow] = {}
    for row in rows:
        distinct_rows.setdefault(row.text, row)
    return tuple(distinct_rows.values())


def read_rows(language: str) -> list[CorpusRow]:
    """Return the model-written texts in `language`. Those in English are replies, which the corpus lacks."""
    sections = json.loads((DATA_DIRECTORY / f"{language}.json").read_bytes())
    return _create_rows(language, {TextType(name): texts for name, texts in sections.items()})


def list_english_prompts() -> list[str]:
    return [prompt for topic in load_corpus().topics if topic.name != FOREIGN_TOPIC for prompt in topic.items]


def embed_texts(texts: Sequence[str], encoder_name: str) -> Tensor:
    """Return a unit vector for each of the normalized `texts`."""
    return load_sentence_encoder(encoder_name, torch.device(select_device())).embed_texts(texts)


def _create_rows(language: str, sections: dict[TextType, list[str]]) -> list[CorpusRow]:
    return [
        CorpusRow(text, normalize_message(text), language, text_type)
        for text_type, texts in sections.items()
        for text in texts
    ]
