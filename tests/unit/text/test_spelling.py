from scopeguard.text.spelling import SpellingCorrector


def test_only_unknown_words_are_corrected():
    corrector = SpellingCorrector(["card", "cart", "balance"])
    assert corrector.correct_spelling("crad cart balnce zebra x1") == "card cart balance zebra x1"
