"""`scopeguard serve` as a process, on the fixture artifact and its tiny model."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
from support.messages import user_message
from support.paths import TINY_MODEL_DIRECTORY
from support.scopes import create_issuer, replace_policy
from support.servers import find_free_port, wait_until


@pytest.fixture
def issuer(tmp_path, tiny_kernel_scope):
    return create_issuer(tmp_path, tiny_kernel_scope)


@contextmanager
def start_server(issuer, *options):
    """Yield the process and a client. Standard output and standard error share one pipe, which nothing reads."""
    port = find_free_port()
    command = [sys.executable, "-m", "scopeguard.cli", "serve", "--port", str(port), "--store", issuer.store.path]
    command += ["--model", TINY_MODEL_DIRECTORY, "--device", "cpu", "--dtype", "float32", *options]
    headers = {"Authorization": f"Bearer {issuer.issue('fixture@1', subject='x' * 4000)}"}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=30) as client,
    ):

        def is_ready():
            assert process.poll() is None, process.stdout.read()
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready, 180)
            yield process, client
        finally:
            process.kill()


def start_request(client, body, sent_bytes):
    """Return a socket that has sent the headers of a chat request, and the first `sent_bytes` of `body`."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=30)
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Authorization: {client.headers['Authorization']}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body[:sent_bytes])
    return connection


def test_unread_output_and_incomplete_body_block_neither_requests_nor_sigterm(issuer):
    body = json.dumps({"messages": [user_message("my card is lost")]}).encode()
    with start_server(issuer) as (process, client), start_request(client, body, 10) as connection:
        for _ in range(40):  # 160 KB of log lines, which exceeds the pipe's capacity
            assert client.post("/v1/check", json={"input": "my card is lost"}).is_success
        assert client.get("/health").is_success
        expected_metric = f'scopeguard_dropped_log_lines_total{{replica="{socket.gethostname()}"}} 0.0'
        assert expected_metric in client.get("/metrics").text
        process.terminate()
        assert connection.recv(4096).startswith(b"HTTP/1.1 503")
        assert process.wait(15) == -signal.SIGTERM


def test_startup_names_damaged_version_and_sigterm_lets_reply_finish(issuer, tmp_path):
    issuer.store.put(replace_policy(issuer.store.get("fixture"), refusal="No."))
    (issuer.store.path / "fixture/2/manifest.json").write_text("{")
    log_path = tmp_path / "decisions.jsonl"
    with socket.create_server(("127.0.0.1", 0)) as upstream_socket:
        upstream_socket.settimeout(30)
        upstream_url = f"http://127.0.0.1:{upstream_socket.getsockname()[1]}/v1"
        body = json.dumps({"messages": [user_message("my card is lost")]}).encode()
        with (
            start_server(issuer, "--log", log_path, "--upstream", upstream_url) as (process, client),
            start_request(client, body, len(body)) as connection,
            upstream_socket.accept()[0] as upstream_connection,
        ):
            process.terminate()
            startup_output = b""
            while b"Waiting for connections" not in startup_output:
                line = process.stdout.readline()
                assert line, startup_output
                startup_output += line
            completion = json.dumps({"choices": [{"message": {"content": "my card is lost"}}]})
            response = f"HTTP/1.1 200 OK\r\nContent-Length: {len(completion)}\r\n\r\n{completion}"
            upstream_connection.sendall(response.encode())
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
            assert process.wait(15) == -signal.SIGTERM
    assert b"fixture@2" in startup_output
    assert json.loads(log_path.read_text())["route"] == "chat"
