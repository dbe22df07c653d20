"""Local servers."""

import socket
import threading
import time
from contextlib import contextmanager

import uvicorn


def find_free_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        return bound_socket.getsockname()[1]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.02)


@contextmanager
def serve_app(app):
    """Serve the ASGI `app` in a thread, and yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, port=find_free_port(), log_level="critical"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{server.config.port}"
    finally:
        server.should_exit = True
        thread.join()
