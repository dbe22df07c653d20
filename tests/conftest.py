"""The shared fixtures. `tests/unit` never uses the real model, so it downloads nothing."""

import shutil
import sys
from functools import cache
from typing import NamedTuple

import pytest
from hypothesis import settings
from support.keyword_classifier import BANKING_KEYWORDS, COOKING_KEYWORDS, use_keyword_classifier
from support.paths import (
    FIXTURE_DIRECTORY,
    GOLDEN_STORE_DIRECTORY,
    MODEL_NAME,
    REPOSITORY_ROOT,
    TINY_MODEL_DIRECTORY,
    TINY_STORE_DIRECTORY,
)
from support.scopes import create_issuer

import scopeguard as sg
from scopeguard import cli

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    """The directory starts with the entries that `make precompute` wrote for the tests' model."""
    cache_directory = shutil.copytree(FIXTURE_DIRECTORY / "cache", tmp_path_factory.mktemp("cache"), dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SCOPEGUARD_CACHE", str(cache_directory))
        yield


# The tiny random model


@pytest.fixture(scope="session")
def tiny_model_and_tokenizer():
    model, tokenizer = sg.load_model(str(TINY_MODEL_DIRECTORY), device="cpu", dtype="float32")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.chat_template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return model, tokenizer


@pytest.fixture(scope="session")
def tiny_model(tiny_model_and_tokenizer):
    return tiny_model_and_tokenizer[0]


@pytest.fixture(scope="session")
def tiny_tokenizer(tiny_model_and_tokenizer):
    return tiny_model_and_tokenizer[1]


@pytest.fixture(scope="session")
def tiny_kernel_scope():
    """The stored artifact. It allows "my card is lost", and its monitor refuses nothing."""
    return sg.Store(TINY_STORE_DIRECTORY).get("fixture")


@pytest.fixture(scope="session")
def tiny_scope(tiny_kernel_scope):
    """A banking scope for the tiny model. The model has no notion of topics, so keywords decide."""
    return use_keyword_classifier(tiny_kernel_scope, BANKING_KEYWORDS)


@pytest.fixture
def tiny_guarded_model(tiny_model, tiny_tokenizer, tiny_scope):
    return sg.wrap(tiny_model, tiny_tokenizer, tiny_scope)


# The real model


@pytest.fixture(scope="session")
def model_and_tokenizer():
    return sg.load_model(MODEL_NAME, device="cpu", dtype="float32")


@pytest.fixture(scope="session")
def model(model_and_tokenizer):
    """LangChain's standard tests override this name, so the fixtures below use `model_and_tokenizer`."""
    return model_and_tokenizer[0]


@pytest.fixture(scope="session")
def tokenizer(model_and_tokenizer):
    return model_and_tokenizer[1]


@pytest.fixture(scope="session")
def golden_scope():
    """The banking policy as ScopeGuard 0.2.1 compiled it."""
    return sg.Store(GOLDEN_STORE_DIRECTORY).get("banking@1")


@pytest.fixture(scope="session")
def banking(model_and_tokenizer):
    policy = sg.Policy.from_file(REPOSITORY_ROOT / "policies/banking.yaml")
    return sg.compile(policy, *model_and_tokenizer, generator=False)


@pytest.fixture(scope="session")
def cooking(model_and_tokenizer):
    policy = sg.Policy.from_file(REPOSITORY_ROOT / "policies/cooking.yaml")
    return sg.compile(policy, *model_and_tokenizer, generator=False)


@pytest.fixture(scope="session")
def keyword_banking(banking):
    return use_keyword_classifier(banking, BANKING_KEYWORDS)


@pytest.fixture(scope="session")
def keyword_cooking(cooking):
    return use_keyword_classifier(cooking, COOKING_KEYWORDS)


@pytest.fixture(scope="session")
def get_guarded_model(model_and_tokenizer):
    """Return a function that wraps the model once for each scope or store."""
    return cache(lambda scope: sg.wrap(*model_and_tokenizer, scope))


@pytest.fixture(scope="session")
def get_issuer(tmp_path_factory):
    """Return a function that creates one issuer for each tuple of scopes."""
    return cache(lambda *scopes: create_issuer(tmp_path_factory.mktemp("issuer"), *scopes))


# The fixtures that depend on the classifier. `with_each_classifier` parametrizes them.


@pytest.fixture
def classifier_type():
    return "compiled"


@pytest.fixture
def banking_scope(request, classifier_type):
    return request.getfixturevalue("keyword_banking" if classifier_type == "keyword" else "banking")


@pytest.fixture
def cooking_scope(request, classifier_type):
    return request.getfixturevalue("keyword_cooking" if classifier_type == "keyword" else "cooking")


@pytest.fixture
def guarded_model(get_guarded_model, banking_scope):
    return get_guarded_model(banking_scope)


@pytest.fixture
def issuer(get_issuer, banking_scope, cooking_scope):
    """The issuer of a store that holds banking@1 and cooking@1. Tests share it, so none may change those two."""
    return get_issuer(banking_scope, cooking_scope)


@pytest.fixture
def token_guarded_model(get_guarded_model, issuer):
    """A guarded model whose scopes are chosen by the tokens of `issuer`."""
    return get_guarded_model(issuer.store)


# The command line


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def project_issuer(tmp_path, monkeypatch, banking):
    """Change to `tmp_path`, which gets the example policies, a key, and a default store that holds banking@1."""
    issuer = create_issuer(tmp_path, banking)
    shutil.copytree(REPOSITORY_ROOT / "policies", tmp_path / "policies")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SCOPEGUARD_STORE", raising=False)
    monkeypatch.setenv("SCOPEGUARD_KEYS", str(issuer.keys))
    return issuer


@pytest.fixture
def run_cli(project_issuer, tmp_path, monkeypatch, capsys):
    """Return a function that runs the `scopeguard` command in this process."""

    def run_command(*arguments, stdin=""):
        stdin_path = tmp_path / "stdin"
        stdin_path.write_text(stdin)
        monkeypatch.setattr(sys, "argv", ["scopeguard", *arguments])
        with stdin_path.open() as stdin_file, pytest.raises(SystemExit) as exit_info:
            monkeypatch.setattr(sys, "stdin", stdin_file)
            cli.main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command
