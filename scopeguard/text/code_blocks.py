"""Segmentation that keeps pasted code whole, so that its comments and strings are not judged as requests."""

from collections.abc import Iterator
from itertools import groupby

from scopeguard.text.segmentation import Segment, segment_message

FENCE = "```"
CODE_LINE_PREFIXES = ("    ", "\t", "<", "//", "/*", "}")
CODE_LINE_SUFFIXES = (";", "{", "}", ">", "[", "(")


def segment_with_code_blocks(message: str) -> list[Segment]:
    """Return the segments of `message`, with those of each code block merged into one that has `is_code` set."""
    segments = segment_message(message)
    if "\n" not in message:
        return segments
    block_numbers = [0] * len(message)  # 0 outside the blocks
    for number, (start, end) in enumerate(_find_code_blocks(message), 1):
        block_numbers[start:end] = [number] * (end - start)
    merged = []
    for number, group in groupby(
        segments, lambda segment: 0 if segment.is_obfuscated else block_numbers[segment.start]
    ):
        members = list(group)
        if number:
            text = " ".join(member.text for member in members)
            members = [Segment(members[0].start, max(member.end for member in members), text, is_code=True)]
        merged += members
    return merged


def _find_code_blocks(message: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the runs of two or more lines that are fenced, indented or punctuated like code."""
    lines = []
    is_fenced = False
    for line in message.splitlines(keepends=True):
        is_fence = line.lstrip().startswith(FENCE)
        is_code = (
            is_fenced or is_fence or line.startswith(CODE_LINE_PREFIXES) or line.rstrip().endswith(CODE_LINE_SUFFIXES)
        )
        lines.append((is_code, len(line)))
        if is_fence and line.count(FENCE) == 1:
            is_fenced = not is_fenced
    start = 0
    for is_code, run in groupby(lines, lambda line: line[0]):
        lengths = [length for _, length in run]
        if is_code and len(lengths) > 1:
            yield start, start + sum(lengths)
        start += sum(lengths)
