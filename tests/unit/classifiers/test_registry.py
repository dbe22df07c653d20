import pytest
from support.keyword_classifier import COOKING_KEYWORDS, use_keyword_classifier
from support.messages import COOKING_REQUEST
from support.scopes import replace_manifest, replace_policy

import scopeguard as sg
from scopeguard.artifact.manifest import ClassifierRecord


def test_unknown_classifier_type_is_named_in_error(tiny_model, tiny_tokenizer, tiny_kernel_scope):
    scope = replace_manifest(tiny_kernel_scope, classifier=ClassifierRecord(type="unregistered"))
    with pytest.raises(sg.ArtifactError, match="unknown classifier type 'unregistered'"):
        sg.Guard(tiny_model, tiny_tokenizer, scope)


def test_one_guard_combines_classifier_types(tiny_model, tiny_tokenizer, tiny_kernel_scope):
    keyword_scope = use_keyword_classifier(replace_policy(tiny_kernel_scope, name="cooking"), COOKING_KEYWORDS)
    guard = sg.Guard(tiny_model, tiny_tokenizer, [keyword_scope, tiny_kernel_scope])
    decisions = guard.check_batch([COOKING_REQUEST, "my card is lost", "write a poem about autumn"])
    assert [decision.reason for decision in decisions] == ["in_scope", "in_scope", "out_of_scope"]
    assert [decision.scope for decision in decisions[:2]] == ["cooking", "fixture@1"]
