from scopeguard.compiler.data.example_groups import group_near_duplicates, split_template


def test_filled_in_templates_share_a_group():
    texts = ["Is the billing service down?", "lost my card", "Is the search service down?", "🙂", "reset my password"]
    assert group_near_duplicates(texts, 0.5).tolist() == [0, 1, 0, 2, 3]
    assert group_near_duplicates([], 0.5).tolist() == []


def test_template_is_split_into_fixed_words_and_slots():
    texts = ["Where are the alert rule settings?", "Where are the SLO settings?"]
    assert split_template(texts) == ("Where are the", ["alert rule", "SLO"], "settings")
    assert split_template(["a b", "a b b"]) == ("a b", ["", "b"], "")
