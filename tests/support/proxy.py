"""A proxy in front of a scripted upstream, on the tiny model."""

import json
from contextlib import contextmanager

import httpx
import openai

import scopeguard as sg
from scopeguard.server import Settings, create_app
from support.servers import serve_app, wait_until


class ProxyClient:
    """Sends requests to the server at `url` under `token`. `log_path` is its decision log."""

    def __init__(self, url, token, log_path, http_client):
        self.url = url
        self.token = token
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key=token, max_retries=0, http_client=http_client)
        self._log_path = log_path
        self._log_offset = log_path.stat().st_size
        self._http_client = http_client

    def post_json(self, route, body, headers=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json", **(headers or {})}
        return self._http_client.post(f"{self.url}/v1/{route}", content=json.dumps(body), headers=headers)

    def post_chat(self, messages, **fields):
        return self.post_json("chat/completions", {"model": "large", "messages": messages, **fields})

    def read_log_record(self, subject):
        """Wait for a record of the token `subject`, and return the last one."""

        def list_records():
            lines = self._log_path.read_bytes()[self._log_offset :].split(b"\n")[:-1]
            return [record for record in map(json.loads, lines) if record["subject"] == subject]

        wait_until(list_records, 10)
        return list_records()[-1]


@contextmanager
def serve_proxy(model_and_tokenizer, issuer, upstream_url, log_path, *, on_decision=None, **settings_fields):
    """Yield a function that returns a `ProxyClient` for a ref and the options of `Issuer.issue`."""
    settings = Settings(issuer.store.path, upstream=upstream_url, log=log_path, **settings_fields)
    guard = sg.Guard(*model_and_tokenizer, issuer.store, shadow=settings.shadow, on_decision=on_decision)
    with serve_app(create_app(settings, guard)) as url, httpx.Client(timeout=30) as http_client:
        yield lambda ref="fixture", **options: ProxyClient(url, issuer.issue(ref, **options), log_path, http_client)


def parse_events(response):
    """Return the JSON data of the events in `response`, without `[DONE]`."""
    lines = response.text.split("\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
