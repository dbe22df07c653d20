from functools import partial

import pytest
from support.proxy import serve_proxy
from support.scopes import create_issuer, replace_policy
from support.servers import serve_app
from support.upstream import ScriptedUpstream


@pytest.fixture(scope="session")
def tiny_issuer(tmp_path_factory, tiny_scope):
    """The issuer of a store that holds `fixture`, and `images`, which also allows images."""
    image_scope = replace_policy(tiny_scope, name="images", allow_images=True)
    return create_issuer(tmp_path_factory.mktemp("issuer"), tiny_scope, image_scope)


@pytest.fixture(scope="module")
def upstream_server():
    upstream = ScriptedUpstream()
    with serve_app(upstream.app) as url:
        upstream.url = url
        yield upstream


@pytest.fixture
def upstream(upstream_server):
    upstream_server.reset_state()
    return upstream_server


@pytest.fixture(scope="module")
def create_client(tiny_model_and_tokenizer, tiny_issuer, upstream_server, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("log") / "decisions.jsonl"
    with serve_proxy(tiny_model_and_tokenizer, tiny_issuer, upstream_server.url, log_path) as create_client:
        yield create_client


@pytest.fixture
def client(create_client, upstream):
    return create_client()


@pytest.fixture
def trusted_client(create_client, upstream):
    return create_client(trust_system=True)


@pytest.fixture
def start_proxy(tiny_model_and_tokenizer, tiny_issuer, tmp_path):
    """Like `serve_proxy`, for a test that needs its own settings."""
    return partial(serve_proxy, tiny_model_and_tokenizer, tiny_issuer, log_path=tmp_path / "decisions.jsonl")
