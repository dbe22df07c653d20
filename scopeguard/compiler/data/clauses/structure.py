"""Splitting of a document into blocks of sentences. This module reads layout only, never the meaning of a word."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from scopeguard.compiler.data.clauses.lines import MAX_TITLE_WORDS, TAG_DEPTH, split_lines
from scopeguard.text.segmentation import split_sentences

MAX_CONTEXT_SENTENCES = 12  # for each block
MAX_PARENT_SENTENCES = 3  # that one lead-in paragraph adds to a context
MAX_CONTEXT_WORDS = 60  # for each sentence of a context

_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*|[^\w\s]")
_SKIPPED = re.compile(r"(?s)```.*?```|<!--(?:(?!<!--).)*?-->|(?<=\])\([^()\s]*\)|\ufeff")
_MARKUP = re.compile(r"[*_`#\[\]<>=]")
_CELL = re.compile(r"[^|]+")


class Word(NamedTuple):
    """A word or punctuation mark, with its character offsets in the document."""

    text: str
    start: int
    end: int


Sentence = tuple[Word, ...]


@dataclass(frozen=True)
class Block:
    """A heading, paragraph, list item or table row. `context` holds the headings and lead-in lines above it."""

    sentences: tuple[Sentence, ...]
    context: tuple[Sentence, ...]
    is_heading: bool
    starts_section: bool  # a heading, a title without markup, or the first block after an XML tag
    may_be_heading: bool  # only its words can show whether it is the heading of the blocks after it


def remove_markup(document: str) -> str:
    """Return `document` with spaces in place of markup, code blocks and comments, so that offsets stay valid."""
    return _MARKUP.sub(" ", _remove_skipped_text(document))


def split_words(text: str, start: int, end: int) -> Sentence:
    """Return the words of `text[start:end]`."""
    return tuple(Word(match[0], *match.span()) for match in _WORD.finditer(text, start, end))


def split_word_sentences(text: str, start: int, end: int) -> tuple[Sentence, ...]:
    """Return the sentences of `text[start:end]`. Line breaks and semicolons do not end a sentence."""
    single_line = re.sub(r"\s", " ", text[start:end]).replace(";", ",")
    sentences = (split_words(text, start + first, start + last) for first, last in split_sentences(single_line))
    return tuple(filter(None, sentences))


def split_blocks(document: str) -> Iterator[Block]:
    """Yield the blocks of `document`, which may be plain text, Markdown, or sections in XML tags."""
    text = remove_markup(document)
    parents: list[tuple[int, Sentence]] = []
    enclosing_parents: list[list[tuple[int, Sentence]]] = []
    column_names: list[Sentence] = []
    follows_tag = False
    for line in split_lines(_remove_skipped_text(document), text):
        follows_tag |= line.kind in ("opening_tag", "closing_tag")
        if line.kind == "closing_tag":
            parents = enclosing_parents.pop() if enclosing_parents else []
            continue
        sentences = split_word_sentences(text, line.start, line.end)
        if line.kind == "opening_tag":
            enclosing_parents.append(parents)
            parents = [(TAG_DEPTH, sentence) for _, sentence in parents[-MAX_CONTEXT_SENTENCES:]]
            parents += [(TAG_DEPTH, sentence) for sentence in sentences]
            continue
        if line.kind != "row" or line.follows_blank_line:
            column_names = []
        if line.kind == "row":
            cells = [split_words(text, *cell.span()) for cell in _CELL.finditer(text, line.start, line.end)]
            sentences = _label_cells(cells, column_names)
            column_names = column_names or [cell[:MAX_TITLE_WORDS] for cell in cells]
        parents = [(depth, sentence) for depth, sentence in parents if depth < line.depth]
        if sentences:
            context = tuple(sentence for _, sentence in parents[-MAX_CONTEXT_SENTENCES:])
            is_heading = line.kind == "heading"
            starts_section = is_heading or line.starts_section or follows_tag
            yield Block(sentences, context, is_heading, starts_section, line.may_be_heading)
            follows_tag = False
        parents += [(line.depth, _shorten_sentence(sentence)) for sentence in sentences[-MAX_PARENT_SENTENCES:]]


def _remove_skipped_text(document: str) -> str:
    return _SKIPPED.sub(lambda match: " " * len(match[0]), document)


def _shorten_sentence(sentence: Sentence) -> Sentence:
    if len(sentence) <= MAX_CONTEXT_WORDS:
        return sentence
    return sentence[: MAX_CONTEXT_WORDS // 2] + sentence[-MAX_CONTEXT_WORDS // 2 :]


def _label_cells(cells: list[Sentence], column_names: list[Sentence]) -> tuple[Sentence, ...]:
    """Return a sentence "column name: cell" for each cell. The added words have zero length in the document."""
    sentences = []
    for index, cell in enumerate(cells):
        if cell and index < len(column_names):
            prefix = [*(word.text for word in column_names[index]), ":"]
            cell = (*(Word(text, cell[0].start, cell[0].start) for text in prefix), *cell)
        sentences.append(cell)
    return tuple(filter(None, sentences))
