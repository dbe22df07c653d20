import pytest
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.compiler.data.clauses.structure import remove_markup, split_blocks


def get_block_paths(document):
    """Return each block as "context > context > sentences"."""
    paths = []
    for block in split_blocks(document):
        parts = [*block.context, [word for sentence in block.sentences for word in sentence]]
        paths.append(" > ".join(" ".join(word.text for word in words) for words in parts))
    return paths


@pytest.mark.parametrize(
    ("document", "expected_paths"),
    [
        ("# A\n## B\n- c\n## D\ne.", ["A", "A > B", "A > B > c", "A > D", "A > D > e ."]),
        ("Never:\r\n\r\n1. a\r\n   - b\r\n\r\nBe kind.", ["Never :", "Never : > a", "Never : > a > b", "Be kind ."]),
        ("Never:\nLoans\nTax\n\nBe kind.", ["Never :", "Never : > Loans", "Never : > Tax", "Be kind ."]),
        ("Never:\n\nLoans\n\nTax", ["Never :", "Never : > Loans", "Never : > Tax"]),
        ("Never:\n- a\n\nLoans\n- b", ["Never :", "Never : > a", "Loans", "Loans > b"]),
        ("Off limits\nLoans\nTax", ["Off limits", "Off limits > Loans", "Off limits > Tax"]),
        ("Off limits\n---\n\nA.\n\nB.", ["Off limits", "Off limits > A .", "Off limits > B ."]),
        ("<off_limits>a</off_limits>\nUse <id> here.", ["off limits > a", "Use id here ."]),
        ("| A | B |\n|--|--|\n| c | d |", ["A B", "A : c B : d"]),
        ("yes:\n  - a\nno_go:\n  - b", ["yes :", "yes : > a", "no go :", "no go : > b"]),
        ("yes: a, b\nno: c", ["yes : a , b", "no : c"]),
        ("Yes\nA\n\nNo\nB", ["Yes", "Yes > A", "No", "No > B"]),
        ("1. A\n- b\n2. C\n- d", ["A", "A > b", "C", "C > d"]),
        ("Bot\n\nNo\n- a", ["Bot", "Bot > No", "Bot > No > a"]),
        ("Bot\n\nNo\nA\nB", ["Bot", "Bot > No", "Bot > No > A", "Bot > No > B"]),
        ("Off limits\nloans\ntax", ["Off limits", "Off limits > loans", "Off limits > tax"]),
        ("A b c d e f g h\nTax", ["A b c d e f g h", "A b c d e f g h > Tax"]),
        ("\u2705 Cards\n\u274c Tax", ["\u2705 Cards", "\u274c Tax"]),
        ("Never discuss the\nfollowing:\n- a", ["Never discuss the following :", "Never discuss the following : > a"]),
        ("Do not discuss\nloans.", ["Do not discuss loans ."]),
        ("- Do not discuss\n  Bitcoin.", ["Do not discuss Bitcoin ."]),
        ("\ufeff# A\n```\nb\n```\n<!-- c -->\n[D](http://e).", ["A", "A > D ."]),
    ],
)
def test_split_blocks_assigns_context(document, expected_paths):
    assert get_block_paths(document) == expected_paths


@pytest.mark.parametrize(
    ("document", "expected_flags"),
    [
        ("1. A\n\nB.\n\n2. C\n\nD.", [True, False, True, False]),
        ("1. A\n2. B\n3. C", [False, False, False]),
        ("- A:\n- b\n- c", [True, False, False]),
        ("A\nB\nC", [False, True, False]),
    ],
)
def test_split_blocks_marks_possible_headings(document, expected_flags):
    assert [block.may_be_heading for block in split_blocks(document)] == expected_flags


def test_semicolon_does_not_end_a_sentence():
    [block] = split_blocks("Never discuss tax law; horse racing and bets; or the weather. Be kind to all.")
    assert len(block.sentences) == 2


LAYOUT_FRAGMENTS = [
    "word ",
    "Word",
    "TITLE CASE",
    "\n",
    "\r\n",
    "# ",
    "- ",
    "  ",
    ":",
    ". ",
    "|",
    "---",
    "**",
    "<t>",
    "</t>",
]


@given(st.lists(st.sampled_from(LAYOUT_FRAGMENTS), max_size=30).map("".join))
def test_split_blocks_keeps_every_word_once_with_its_offsets(document):
    text = remove_markup(document)
    sentences = [sentence for block in split_blocks(document) for sentence in block.sentences]
    words = [word for sentence in sentences for word in sentence if word.start < word.end]
    assert all(text[word.start : word.end] == word.text for word in words)
    assert sum(word.text.count("ord") for word in words) == document.count("ord")
