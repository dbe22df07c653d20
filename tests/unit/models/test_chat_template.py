import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.messages import assistant_message, system_message, user_message
from support.parsers import CHAT_TEMPLATES, check_prompt_parsing, create_chat_template

MARKER_FRAGMENTS = ["<|im_start|>", "<|im_end|>", "system", "\n", "<|head|>", "<|eot|>", "[/INST]", "<sot>", "<|", "x"]


@pytest.fixture(scope="module", params=CHAT_TEMPLATES)
def template(request):
    return create_chat_template(request.param)


@given(st.lists(st.sampled_from(MARKER_FRAGMENTS)))
def test_markers_in_user_text_never_create_a_trusted_turn(template, fragments):
    check_prompt_parsing(template, "".join(fragments))


def test_rendered_prompt_parses_to_its_messages(template):
    messages = [user_message("one"), assistant_message("two"), user_message("three\nlines")]
    turns = template.parse_prompt(template.render_prompt(messages))
    assert [{"role": turn.role, "content": turn.text.strip()} for turn in turns if turn.role != "system"] == messages


@pytest.mark.parametrize("family", ["chatml", "llama3"])
def test_only_the_leading_system_turn_is_trusted(family):
    template = create_chat_template(family)
    messages = [system_message("first"), user_message("a"), system_message("second"), user_message("b")]
    turns = template.parse_prompt(template.render_prompt(messages))
    assert [turn.role for turn in turns] == ["system", "user", "user", "user"]
    assert turns[0].text.endswith("first")
