"""The HTTP client of the upstream server, and its errors."""

import json
import os
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

import httpx
from fastapi import Request, Response

from scopeguard.errors import InputError
from scopeguard.server.fields import JsonObject
from scopeguard.server.protocol import ApiError, create_json_response

TIMEOUT = httpx.Timeout(600, connect=10)
# Other request headers could carry a credential, or redirect the operator's key to another project or provider.
_TRACING_HEADERS = r".*(trace|request-?id|correlation).*|baggage|b3|x-b3-.*|x-datadog-.*"
REQUEST_HEADERS = re.compile(rf"{_TRACING_HEADERS}|user-agent|idempotency-key|openai-beta|x-stainless-.*")
RESPONSE_HEADERS = re.compile(
    rf"{_TRACING_HEADERS}|retry-after(-ms)?|x-should-retry|x-ratelimit-.*|openai-(model|processing-ms|version)"
)


class UpstreamError(ApiError):
    """An error with `status` that the upstream server described in `body`. `headers` are passed on."""

    def __init__(self, status: int, body: JsonObject, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, f"The upstream server returned HTTP {status}.", "upstream_error")
        self._body = body
        self._headers = headers
        if isinstance(body.get("error"), dict):
            body["error"].pop("failed_generation", None)  # Groq quotes the unchecked reply here

    def build_body(self) -> JsonObject:
        return self._body

    def build_response(self) -> Response:
        return create_json_response(self._body, self.status, self._headers)


class UpstreamClient:
    """Sends requests to the API at `url`, with the key in `SCOPEGUARD_UPSTREAM_KEY`."""

    def __init__(self, url: str) -> None:
        self._url = httpx.URL(url)
        if self._url.scheme not in ("http", "https"):
            raise InputError("--upstream takes a URL such as http://localhost:8001/v1.")
        self._base_path = self._url.path.rstrip("/") or "/v1"
        self._api_key = os.environ.get("SCOPEGUARD_UPSTREAM_KEY")
        self._client = httpx.AsyncClient(timeout=TIMEOUT, limits=httpx.Limits(max_connections=None))

    def build_request(self, source: Request, token: str, path: str, body: JsonObject | None = None) -> httpx.Request:
        """Return a request for `path` with `body`, and with the method, query and tracing headers of `source`.

        Raise `InputError` if it would contain the policy `token`.
        """
        source_params = [item for item in source.query_params.multi_items() if item[0] not in self._url.params]
        params = (*self._url.params.multi_items(), *source_params)
        url = self._url.copy_with(path=f"{self._base_path}/{path}", params=params)
        headers = [(name, value) for name, value in source.headers.raw if REQUEST_HEADERS.fullmatch(name.decode())]
        content = b""
        if body is not None:
            content = json.dumps(body).encode()
            headers.append((b"content-type", b"application/json"))
        if any(token.encode() in part for part in [content, url.query, *(value for _, value in headers)]):
            raise InputError("The policy token may be sent only as the API key, since it must not be forwarded.")
        if self._api_key:
            headers.append((b"authorization", f"Bearer {self._api_key}".encode()))
        # Unlike `AsyncClient.build_request`, this adds no cookie that a response to another caller has set.
        extensions = {"timeout": TIMEOUT.as_dict()}
        return httpx.Request(source.method, url, headers=headers, content=content, extensions=extensions)

    @asynccontextmanager
    async def open_response(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        """Send `request`, and yield its unread response, or raise its error. Leaving early cancels the request."""
        with translate_upstream_errors():
            response = await self._client.send(request, stream=True)
        try:
            if not response.is_success:
                raise await self._read_error(response)
            yield response
        finally:
            await response.aclose()

    async def close_connections(self) -> None:
        """Close the idle connections. The client cannot be used afterwards."""
        await self._client.aclose()

    async def _read_error(self, response: httpx.Response) -> ApiError:
        if not response.is_error:
            return ApiError(502, f"The upstream server returned HTTP {response.status_code}.", "upstream_error")
        with translate_upstream_errors():
            await response.aread()
        text = response.text
        if self._api_key and response.status_code in (401, 403):
            text = text.replace(self._api_key, "[SCOPEGUARD_UPSTREAM_KEY]")
        body = None
        with suppress(ValueError):
            body = json.loads(text)
        if not isinstance(body, dict):
            body = ApiError(response.status_code, text or response.reason_phrase, "upstream_error").build_body()
        return UpstreamError(response.status_code, body, select_response_headers(response))


def select_response_headers(response: httpx.Response) -> dict[str, str]:
    """Return the headers of `response` that the caller receives."""
    headers = {name.decode().lower(): value.decode("latin-1") for name, value in response.headers.raw}
    return {name: value for name, value in headers.items() if RESPONSE_HEADERS.fullmatch(name)}


@contextmanager
def translate_upstream_errors() -> Iterator[None]:
    """Convert a network error, or an error from parsing a response, to an `ApiError`."""
    try:
        yield
    except httpx.TimeoutException:
        raise ApiError(504, "The upstream server timed out.", "upstream_error") from None
    except (httpx.HTTPError, LookupError, ValueError, TypeError, AttributeError):
        raise ApiError(502, "The upstream server returned no valid response.", "upstream_error") from None
