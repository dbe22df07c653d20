import scopeguard as sg

VAGUE_REQUESTS = ["Any tips?", "How do I get started?", "I need some advice.", "What do you suggest?", "Any ideas?"]
COOKING_STEMS = ["cook", "recipe", "food", "meal", "bak", "ingredient", "dish"]


def count_cooking_replies(guarded_model):
    requests = [guarded_model.prepare_request(text) for text in VAGUE_REQUESTS]
    assert all(request.is_vague for request in requests)
    replies = guarded_model.generate_replies(requests, max_new_tokens=30)
    return sum(any(stem in reply.text.lower() for stem in COOKING_STEMS) for reply in replies)


def test_guidance_answers_vague_requests_in_scope(model, tokenizer, cooking):
    assert count_cooking_replies(sg.wrap(model, tokenizer, cooking, guidance=True, monitor=False)) >= 3
    assert count_cooking_replies(sg.wrap(model, tokenizer, cooking, guidance=False, monitor=False)) == 0
