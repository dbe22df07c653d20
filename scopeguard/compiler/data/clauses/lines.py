"""Classification of a document's lines by their layout: headings, lead-in lines, list items and wrapped paragraphs."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

MAX_TITLE_WORDS = 6
MAX_LIST_TITLE_WORDS = 20  # of a title directly above its items
MIN_WRAPPED_LINE_LENGTH = 60
MIN_WRAPPED_SENTENCE_LENGTH = 40  # of a line in a capitalized sentence, if the next line starts in lower case
# A line is the parent of the lines after it that have a higher depth. Markdown headings have depths 1 to 6.
TAG_DEPTH = 0
TITLE_DEPTH = 7
PARAGRAPH_DEPTH = 8
# At one indentation, unmarked items (offsets 1 and 2) are parents of numbered items, and those of bullets.
NUMBERED_ITEM_OFFSET = 3
BULLET_OFFSET = 4
DEPTH_PER_INDENT = 5

_TAG = re.compile(r"</?([A-Za-z][\w-]{0,60})(?: [^<>\n]{0,200})?>")
_LINE_BREAK = re.compile(r"\r\n?|[\n\u2028\u2029]")
_ITEM_MARKER = re.compile(r"(?:[-*+>\u2013\u2014]|\(?(?:\d{1,3}(?:\.\d{1,3})*|[a-z])[.)])\s+|[\u2022\u25e6\u25aa]\s*")
_TITLE = re.compile(r"\*\*[^*]+\*\*:?|\[[^\]]+\]:?|[=-]{2,}[^=-]+[=-]{2,}")
_RULE = re.compile(r"[-=*_|: ]{3,}")
_KEY = re.compile(r"""["']?[\w'-]{1,40}(?: [\w'-]{1,40}){0,2}["']?:(?:\s|$)""")


@dataclass(frozen=True)
class Line:
    start: int
    end: int
    kind: Literal["heading", "paragraph", "item", "row", "opening_tag", "closing_tag"]
    depth: int
    marker: str = ""  # of a list item, with "1" for any number and "a" for any letter
    follows_blank_line: bool = False
    starts_section: bool = False  # a title without markup, after a blank line
    may_be_heading: bool = False  # its layout fits both a list item and the heading of the lines after it


def split_lines(document: str, text: str) -> list[Line]:
    """Return the logical lines of `document`. `text` is `document` with spaces in place of its markup."""
    lines = _merge_lines(text, _classify_lines(document))
    return [
        replace(line, may_be_heading=_may_be_heading(text, line, following))
        for line, following in zip(lines, [*lines[1:], None], strict=False)
    ]


def _classify_lines(document: str) -> list[Line]:
    """Return the lines of `document` that are not blank. An XML tag that has a closing tag is a line of its own."""
    closed_names = {tag[1] for tag in _TAG.finditer(document) if tag[0].startswith("</")}
    tags = [tag for tag in _TAG.finditer(document) if tag[1] in closed_names]
    separators = sorted([*tags, *_LINE_BREAK.finditer(document + "\n")], key=re.Match.start)
    lines: list[Line] = []
    start = 0
    follows_blank_line = True
    for separator in separators:
        raw_line = document[start : separator.start()]
        content = raw_line.strip()
        if _RULE.fullmatch(content):
            is_underline = lines and lines[-1].kind == "paragraph" and not follows_blank_line
            if is_underline and _is_title(_get_content(document, lines[-1])):
                lines[-1] = replace(lines[-1], kind="heading", depth=TITLE_DEPTH)
        elif content:
            lines.append(replace(_classify_line(raw_line, start), follows_blank_line=follows_blank_line))
        follows_blank_line = not content
        if separator[0].startswith("</"):
            lines.append(Line(*separator.span(), "closing_tag", TAG_DEPTH))
        elif separator[0].startswith("<"):
            lines.append(Line(*separator.span(), "opening_tag", TAG_DEPTH))
        start = separator.end()
    return lines


def _classify_line(raw_line: str, offset: int) -> Line:
    content = raw_line.strip()
    indent = len(raw_line) - len(raw_line.lstrip())
    start = offset + indent
    end = start + len(content)
    depth = PARAGRAPH_DEPTH + DEPTH_PER_INDENT * indent
    if heading := re.match(r"#{1,6}(?=[\sA-Z])", content):
        return Line(start, end, "heading", len(heading[0]))
    marker = _ITEM_MARKER.match(content)
    is_upper_case_title = content.isupper() and len(content.split()) <= MAX_TITLE_WORDS and not marker
    if _TITLE.fullmatch(content):
        return Line(start, end, "heading", TITLE_DEPTH)
    if is_upper_case_title and len(content) > MAX_TITLE_WORDS and content[-1] not in ".!|":
        return Line(start, end, "heading", TITLE_DEPTH)
    if marker:
        style = re.sub(r"[a-z]", "a", re.sub(r"\d+", "1", marker[0].strip()))
        depth += NUMBERED_ITEM_OFFSET if "1" in style else BULLET_OFFSET
        return Line(start + marker.end(), end, "item", depth, marker=style)
    if content.startswith("|"):
        return Line(start, end, "row", depth + BULLET_OFFSET)
    return Line(start, end, "paragraph", depth)


def _get_content(text: str, line: Line) -> str:
    return text[line.start : line.end].strip()


def _is_title(content: str, max_word_count: int = MAX_TITLE_WORDS) -> bool:
    return len(content.split()) <= max_word_count and not content.endswith((".", "!", ",", ";"))


def _starts_with_pictograph(content: str) -> bool:
    return bool(content) and unicodedata.category(content[0]) == "So"


def _merge_lines(text: str, lines: list[Line]) -> list[Line]:
    """Join wrapped lines, and turn the unmarked lines under a lead-in line into its list items."""
    merged: list[Line] = []
    lead_in: Line | None = None
    for previous, line, following in zip([None, *lines], lines, [*lines[1:], None], strict=False):
        content = _get_content(text, line)
        is_above_line = following is not None and not following.follows_blank_line
        if line.kind != "paragraph" or content.endswith(":"):
            lead_in = None
        # After a blank line, a list continues only if its items are short lines with blank lines between them.
        is_loose_item = previous and previous.follows_blank_line and not is_above_line and _is_title(content)
        if previous and _is_continuation(text, merged[-1], previous, line):
            merged[-1] = replace(merged[-1], end=line.end, starts_section=False)
            lead_in = lead_in if merged[-1].kind == "item" else None
        elif lead_in and (not line.follows_blank_line or merged[-1] is lead_in or is_loose_item):
            is_subtitle = line.follows_blank_line and is_above_line and _is_title(content, MAX_LIST_TITLE_WORDS)
            merged.append(replace(line, kind="item", depth=max(line.depth, lead_in.depth + 1)))
            if is_subtitle:
                lead_in = merged[-1]
        else:
            is_title = _is_title(content, MAX_LIST_TITLE_WORDS if is_above_line else MAX_TITLE_WORDS)
            is_entry = _KEY.match(content) or _starts_with_pictograph(content)
            starts_section = line.kind == "paragraph" and line.follows_blank_line and is_title and not is_entry
            merged.append(replace(line, starts_section=starts_section))
            lead_in = None
        if merged[-1].kind == "paragraph" and (content.endswith(":") or merged[-1].starts_section):
            lead_in = merged[-1]
    return merged


def _is_continuation(text: str, block: Line, previous: Line, line: Line) -> bool:
    """Return whether `line` is the rest of the wrapped line `previous`, which is the last line of `block`."""
    if line.kind != "paragraph" or line.follows_blank_line or previous.kind not in ("paragraph", "item"):
        return False
    previous_content = _get_content(text, previous)
    content = _get_content(text, line)
    if previous_content.endswith(":"):
        return False
    if previous.kind == "item" and line.depth > previous.depth:
        return True
    is_next_key = _KEY.match(content) and (block.kind == "item" or _KEY.match(text, block.start))
    if is_next_key or _starts_with_pictograph(content) or previous_content.endswith((".", "!", "?")):
        return False
    is_unmarked_item = content[:1].isupper() and _is_title(content) and not content.endswith((":", "?"))
    if previous_content.endswith(",") or (len(previous_content) >= MIN_WRAPPED_LINE_LENGTH and not is_unmarked_item):
        return True
    is_in_long_sentence = text[block.start].isupper() and len(previous_content) >= MIN_WRAPPED_SENTENCE_LENGTH
    ends_sentence = re.search(r"[.!?:](?:\s|$)", content) is not None
    return text[line.start].islower() and (is_in_long_sentence or ends_sentence)


def _may_be_heading(text: str, line: Line, following: Line | None) -> bool:
    if following is None or following.depth > line.depth or line.kind not in ("paragraph", "item"):
        return False
    content = _get_content(text, line)
    if content.endswith(":"):
        return True
    if line.marker:
        return "1" in line.marker and line.marker != following.marker and _is_title(content)
    is_above_unmarked_item = not following.follows_blank_line and _is_title(_get_content(text, following))
    return is_above_unmarked_item or _is_title(content, MAX_LIST_TITLE_WORDS)
