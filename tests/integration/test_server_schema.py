"""Requests that are generated from the server's OpenAPI schema."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from support.servers import serve_app

from scopeguard.server.app import create_app
from scopeguard.server.settings import Settings


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/check", "/beta/litellm_basic_guardrail_api"])
@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode), ids=str)
def test_generated_requests_cause_no_server_error(token_guarded_model, issuer, tmp_path, route, mode):
    headers = {"Authorization": f"Bearer {issuer.issue('banking')}"}
    server_settings = Settings(issuer.store.path, log=tmp_path / "decisions.jsonl", max_tokens=2)
    with serve_app(create_app(server_settings, token_guarded_model)) as url:
        operation = schemathesis.openapi.from_url(f"{url}/openapi.json")[route]["POST"]

        @settings(max_examples=30, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy(generation_mode=mode))
        def check_status(case):
            assert case.call(headers=headers).status_code < 500

        check_status()
