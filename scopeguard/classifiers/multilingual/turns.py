"""The division of a turn between the English classifier and the multilingual one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from scopeguard.classifiers.base import PreviousTurn, Turn
from scopeguard.text.code_blocks import segment_with_code_blocks
from scopeguard.text.language_routing import LanguageRouter
from scopeguard.text.languages import ENGLISH
from scopeguard.text.segmentation import Segment


@dataclass(frozen=True)
class RoutedText:
    """A message's `text`, with the language that each of its `segments` is judged in."""

    text: str
    segments: Sequence[Segment]
    languages: Sequence[str]

    @property
    def native_indices(self) -> list[int]:
        """The indices of the segments that are not judged as English."""
        return [index for index, language in enumerate(self.languages) if language != ENGLISH]

    def extract_english_text(self) -> str:
        """Return `text` with line breaks in place of the other languages' segments, so that offsets do not change."""
        if not self.native_indices:
            return self.text
        characters = ["\n"] * len(self.text)
        for segment, language in zip(self.segments, self.languages, strict=True):
            if language == ENGLISH:
                characters[segment.start : segment.end] = self.text[segment.start : segment.end]
        return "".join(characters)


@dataclass(frozen=True)
class RoutedTurn:
    """`english_turn` is the part of `turn` that the English classifier judges, or None if there is none."""

    turn: Turn
    routed: RoutedText
    english_turn: Turn | None


def route_message(router: LanguageRouter, text: str, default: str = ENGLISH) -> RoutedText:
    """Assign the segments of `text` to languages. `default` is as in `LanguageRouter.route_segments`."""
    segments = segment_with_code_blocks(text)
    return RoutedText(text, segments, router.route_segments(text, segments, default))


def route_turn(router: LanguageRouter, turn: Turn, *, is_english: bool = False) -> RoutedTurn:
    """Divide `turn`, unless it `is_english`. A turn with no language, such as a name, has that of earlier turns."""
    previous = [route_message(router, previous_turn.text) for previous_turn in turn.previous_turns]
    previous_languages = [routed.languages[index] for routed in previous for index in routed.native_indices]
    routed = RoutedText(turn.text, (), ())
    if not is_english:
        routed = route_message(router, turn.text, previous_languages[-1] if previous_languages else ENGLISH)
    english_text = routed.extract_english_text()
    if routed.native_indices and not english_text.strip():
        return RoutedTurn(turn, routed, None)
    english_turns = (
        PreviousTurn(previous_turn.role, routed_turn.extract_english_text())
        for previous_turn, routed_turn in zip(turn.previous_turns, previous, strict=True)
    )
    previous_turns = tuple(previous_turn for previous_turn in english_turns if previous_turn.text.strip())
    return RoutedTurn(turn, routed, replace(turn, text=english_text, previous_turns=previous_turns))
