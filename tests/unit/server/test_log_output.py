import errno
import os
from unittest.mock import Mock

import pytest

from scopeguard.server.output import BackgroundWriter, FileSink, StreamSink


def write_line(writer, line):
    writer.write(line)
    assert writer.wait_until_drained(30) == 0


@pytest.mark.parametrize(
    "rotate_file",
    [
        lambda path: path.rename(path.with_suffix(".1")),
        lambda path: (path.rename(path.with_suffix(".1")), path.touch()),
        lambda path: path.unlink(),
        lambda path: os.truncate(path, 0),
    ],
    ids=["rename", "rename and create", "delete", "truncate"],
)
def test_file_sink_follows_rotation(tmp_path, rotate_file):
    path = tmp_path / "decisions.jsonl"
    writer = BackgroundWriter(FileSink(path))
    write_line(writer, b"first\n")
    assert path.stat().st_mode & 0o077 == 0
    rotate_file(path)
    write_line(writer, b"second\n")
    assert path.read_bytes() == b"second\n"


def test_full_disk_counts_drops_and_leaves_no_partial_line(tmp_path, monkeypatch, caplog):
    path = tmp_path / "decisions.jsonl"
    sink = FileSink(path)
    on_drop = Mock()
    writer = BackgroundWriter(sink, on_drop=on_drop)
    original_write = os.write

    def write_within_quota(descriptor, data):
        if descriptor != sink.descriptor:
            return original_write(descriptor, data)
        free_bytes = 9 - path.stat().st_size
        if free_bytes == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_write(descriptor, data[:free_bytes])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_within_quota)
        for line in (b"first\n", b"second\n", b"third\n"):
            write_line(writer, line)
    write_line(writer, b"fourth\n")
    assert path.read_bytes() == b"first\nfourth\n"
    assert on_drop.call_count == 2
    assert caplog.text.count("No space left") == 1


@pytest.mark.parametrize("is_blocking", [True, False])
def test_unread_pipe_buffers_lines_then_counts_drops(is_blocking):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, is_blocking)
    on_drop = Mock()
    writer = BackgroundWriter(StreamSink(write_descriptor, "pipe"), on_drop=on_drop, max_buffer_bytes=3 * 2**20)
    lines = [str(index).encode() * 2**20 + b"\n" for index in range(5)]  # each exceeds the pipe's capacity
    for line in lines:
        writer.write(line)
    assert writer.wait_until_drained(0.05) == 3
    assert on_drop.call_count == 2
    with os.fdopen(read_descriptor, "rb") as reader:
        assert [reader.readline() for _ in range(3)] == lines[:3]
        assert writer.wait_until_drained(30) == 0
        write_line(writer, b"resumed\n")
        assert reader.readline() == b"resumed\n"
    os.close(write_descriptor)
