"""The interactive part of `scopeguard review`."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import typer

from scopeguard.cli.common import print_text, shorten_text

if TYPE_CHECKING:
    from scopeguard.authoring.review import Cluster, ReviewSession

MORE_KEY = "m"
SPLIT_KEY = "p"
UNDO_KEY = "u"
QUIT_KEY = "q"
LABELS_BY_KEY = {"a": True, "y": True, "d": False, "n": False, "s": None}
LABEL_NAMES = {True: "allowed", False: "denied", None: "skipped"}
SAMPLE_PAGE_SIZE = 10
MAX_SAMPLE_LENGTH = 200


def collect_answers(session: "ReviewSession", max_answer_count: int, save_answers: Callable[[], None]) -> None:
    """Ask about up to `max_answer_count` clusters of `session`, and call `save_answers` after each change."""
    while len(session.answers) < max_answer_count:
        clusters = session.select_clusters(max_answer_count - len(session.answers))
        if not clusters:
            print_text("\nNo cluster is left to review.")
            return
        cluster = clusters[0]
        reviewed_count = session.message_count - session.open_message_count
        position = f"{len(session.answers) + 1}/{len(session.answers) + len(clusters)}"
        print_text(f"\n[{position}, {reviewed_count:,} of {session.message_count:,} messages reviewed]")
        key = _ask_about_cluster(cluster)
        if key == QUIT_KEY:
            print_text("quit")
            return
        if key == SPLIT_KEY:
            session.split_cluster(cluster)
            print_text("split")
        elif key == UNDO_KEY:
            print_text("undone" if session.undo_action() else "nothing to undo")
            save_answers()
        else:
            session.record_answer(cluster, LABELS_BY_KEY[key])
            save_answers()
            print_text(LABEL_NAMES[LABELS_BY_KEY[key]])


def _ask_about_cluster(cluster: "Cluster") -> str:
    """Show `cluster`, with more of its messages on request, and return the first key that is not `MORE_KEY`."""
    print_text(_format_question(cluster))
    for example in cluster.examples:  # in full, since an answer adds them to the policy
        print_text(f"  * {' '.join(example.split())}")
    shown_count = len(cluster.examples)
    while True:
        actions = {"a": "(a)llow", "d": "(d)eny", "s": "(s)kip"}
        if shown_count < len(cluster.texts):
            actions[MORE_KEY] = "(m)ore"
        if len(cluster.texts) > 1:
            actions[SPLIT_KEY] = "s(p)lit"
        actions |= {UNDO_KEY: "(u)ndo", QUIT_KEY: "(q)uit"}
        print_text(f"{'  '.join(actions.values())}: ", end="")
        key = _read_key([*actions, *LABELS_BY_KEY])
        if key != MORE_KEY:
            return key
        print_text("more")
        for text in cluster.texts[shown_count : shown_count + SAMPLE_PAGE_SIZE]:
            print_text(f"    {shorten_text(text, MAX_SAMPLE_LENGTH)}")
        shown_count += SAMPLE_PAGE_SIZE


def _format_question(cluster: "Cluster") -> str:
    verdict, question = ("allowed", "keep allowing?") if cluster.is_allowed else ("refused", "allow?")
    noun = "message" if cluster.message_count == 1 else "messages"
    topic = f" about {', '.join(cluster.keywords)}" if cluster.keywords else ""
    return f"{cluster.message_count:,} {verdict} {noun}{topic}: {question}"


def _read_key(valid_keys: Sequence[str]) -> str:
    """Return the next of `valid_keys` from standard input, or `QUIT_KEY` at the end of input or on an interrupt."""
    while True:
        try:
            character = typer.getchar() if sys.stdin.isatty() else sys.stdin.read(1)
        except (KeyboardInterrupt, EOFError):
            return QUIT_KEY
        key = character.lower() or QUIT_KEY
        if key in valid_keys:
            return key
