"""The examples and links of the documentation. The README's example compiles, so it is in `tests/quality`."""

import re

import pytest
from support.docs import extract_examples
from support.paths import REPOSITORY_ROOT
from support.servers import serve_app

import scopeguard as sg
from scopeguard.server.app import create_app
from scopeguard.server.settings import Settings

PAGES = sorted(REPOSITORY_ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, project_issuer, monkeypatch, model, tokenizer, cooking):
    project_issuer.store.put(cooking)
    monkeypatch.setenv("POLICY_TOKEN", project_issuer.issue("banking"))
    program = extract_examples(page)
    assert "assert " in program
    app = create_app(Settings(project_issuer.store.path), sg.wrap(model, tokenizer, project_issuer.store))
    with serve_app(app) as url:
        exec(program.replace("http://127.0.0.1:8000", url), {})


def test_relative_links_name_existing_files():
    for page in [REPOSITORY_ROOT / "README.md", *PAGES]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
