import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
from support.messages import BANKING_REQUEST, POEM_REQUEST, user_message
from support.servers import find_free_port, wait_until


def list_replicas(process):
    replicas = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(child.cmdline()):
                replicas.append(child)
    return replicas


def test_replicas_log_every_decision_survive_a_crash_and_stop_on_sigterm(issuer, tmp_path):
    port = find_free_port()
    subject = "two words __ray_tqdm_magic_token__"
    headers = {"Authorization": f"Bearer {issuer.issue('banking', subject=subject)}"}
    command = [sys.executable, "-m", "scopeguard.cli", "serve", "--replicas", "2", "--port", str(port)]
    command += ["--store", issuer.store.path]
    stdout_path = tmp_path / "stdout"
    with stdout_path.open("wb") as stdout:
        process = subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": "local"}, cwd=tmp_path, stdout=stdout)

    def post_request(route, text):
        """Return the response body, or None while the server is unavailable."""
        assert process.poll() is None
        with suppress(httpx.TransportError):
            body = {"messages": [user_message(text)], "max_tokens": 3}
            response = httpx.post(f"http://127.0.0.1:{port}/v1/{route}", json=body, headers=headers, timeout=60)
            if response.is_success:
                return response.json()

    def is_allowed(text):
        completion = post_request("chat/completions", text)
        return completion and completion["scopeguard"]["allowed"]

    def read_check_records():
        complete_lines = stdout_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in complete_lines if '"check"' in line]

    children = []
    try:
        wait_until(lambda: is_allowed(BANKING_REQUEST), 240)
        wait_until(lambda: len(list_replicas(process)) == 2)
        with ThreadPoolExecutor(4) as executor:
            assert all(executor.map(post_request, ["check"] * 20, [POEM_REQUEST] * 20))
        wait_until(lambda: len(read_check_records()) >= 20)
        assert [record["subject"] for record in read_check_records()] == [subject] * 20

        replica_labels = set()

        def has_both_replica_labels():
            response = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=60)
            assert response.headers.get_list("x-request-id") == [response.headers["x-scopeguard-request-id"]]
            replica_labels.update(re.findall(r'replica="(.+?)"', response.text))
            return len(replica_labels) == 2

        wait_until(has_both_replica_labels, 120)

        list_replicas(process)[0].kill()
        wait_until(lambda: is_allowed(BANKING_REQUEST), 60)
        assert [is_allowed(text) for text in (BANKING_REQUEST, POEM_REQUEST) * 3] == [True, False] * 3

        children = psutil.Process(process.pid).children(recursive=True)
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"POST /v1/check HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
            process.terminate()
            process.wait(60)
    finally:
        if process.poll() is None:
            children = psutil.Process(process.pid).children(recursive=True)
        for remaining_process in [process, *children]:
            with suppress(psutil.Error):
                remaining_process.kill()
        process.wait()
