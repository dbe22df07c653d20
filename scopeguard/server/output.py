"""Log output that never blocks its caller, whatever happens to the file or pipe behind it."""

import io
import logging
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2
MAX_BUFFER_BYTES = 16 * 2**20
DRAIN_TIMEOUT_SECONDS = 1.0

logger = logging.getLogger("scopeguard.server")


class StreamSink:
    """Blocking writes to the open file `descriptor`. `name` identifies it in warnings."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.name = name

    def write_record(self, record: bytes) -> None:
        """Write all of `record`, or raise `OSError`."""
        written_bytes = 0
        while written_bytes < len(record):
            try:
                written_bytes += os.write(self.descriptor, record[written_bytes:])
            except BlockingIOError:  # the parent process opened the pipe with O_NONBLOCK
                select.select([], [self.descriptor], [])
            except OSError:
                if written_bytes:
                    self._remove_partial_record(written_bytes)
                raise

    def _remove_partial_record(self, byte_count: int) -> None:
        """Remove the last `byte_count` bytes of a file, which would otherwise corrupt the next line."""
        with suppress(OSError):  # a pipe is not seekable
            end_offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
            if os.fstat(self.descriptor).st_size == end_offset:  # no other process has appended since
                os.ftruncate(self.descriptor, end_offset - byte_count)
                os.lseek(self.descriptor, end_offset - byte_count, os.SEEK_SET)


class FileSink(StreamSink):
    """Appends to the file at `path`, and reopens it after it has been renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        super().__init__(self._open_file(), str(path))

    def write_record(self, record: bytes) -> None:
        """Append all of `record` to the file that is now at `path`, or raise `OSError`."""
        if self._is_rotated():
            previous_descriptor = self.descriptor
            self.descriptor = self._open_file()
            os.close(previous_descriptor)
        super().write_record(record)

    def _open_file(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _is_rotated(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self.descriptor))
        except FileNotFoundError:
            return True


class BackgroundWriter(io.RawIOBase):
    """A binary stream that buffers each `write` as one record, which a daemon thread writes to `sink`.

    A record is dropped if the write fails, or if `max_buffer_bytes` are already buffered. `on_drop` is called for each
    dropped record, and a warning is logged for each series of drops.
    """

    def __init__(
        self, sink: StreamSink, *, on_drop: Callable[[], None] | None = None, max_buffer_bytes: int = MAX_BUFFER_BYTES
    ) -> None:
        self._sink = sink
        self._on_drop = on_drop
        self._max_buffer_bytes = max_buffer_bytes
        self._records: deque[bytes] = deque()  # includes the record that is being written
        self._buffered_bytes = 0
        self._overflow_count = 0
        self._condition = threading.Condition()
        threading.Thread(target=self._run_worker, name="scopeguard-log-writer", daemon=True).start()

    def write(self, data: Any) -> int:
        """Buffer the bytes-like `data`, and return its length without waiting for the sink."""
        record = bytes(data)
        with self._condition:
            if self._buffered_bytes >= self._max_buffer_bytes:
                self._overflow_count += 1
                self._count_drop()
            else:
                self._records.append(record)
                self._buffered_bytes += len(record)
                self._condition.notify_all()
        return len(record)

    def wait_until_drained(self, timeout_seconds: float = DRAIN_TIMEOUT_SECONDS) -> int:
        """Wait up to `timeout_seconds` for the buffer to empty, and return the number of records still in it."""
        with self._condition:
            self._condition.wait_for(lambda: not self._records, timeout_seconds)
            return len(self._records)

    @property
    def name(self) -> str:
        return self._sink.name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._sink.descriptor

    def isatty(self) -> bool:
        return os.isatty(self._sink.descriptor)

    def _count_drop(self) -> None:
        if self._on_drop is not None:
            self._on_drop()

    def _run_worker(self) -> None:
        """Write records in order. Warnings are logged only from this thread, because logging may block too."""
        is_failing = False
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._records)
                record = self._records[0]
            try:
                self._sink.write_record(record)
                is_failing = False
            except OSError as error:
                self._count_drop()
                if not is_failing:
                    logger.warning("Dropping log lines: cannot write to %s: %s.", self._sink.name, error.strerror)
                is_failing = True
            with self._condition:
                self._records.popleft()
                self._buffered_bytes -= len(record)
                overflow_count = 0
                if not self._records:
                    overflow_count = self._overflow_count
                    self._overflow_count = 0
                    self._condition.notify_all()
            if overflow_count:
                logger.warning("Dropped %d log lines while %s was blocked.", overflow_count, self._sink.name)


@contextmanager
def buffer_standard_streams() -> Iterator[None]:
    """Route `sys.stdout` and `sys.stderr` through background writers, so that an unread pipe blocks no log call."""
    stdout_writer = BackgroundWriter(StreamSink(STDOUT_DESCRIPTOR, "standard output"))
    stderr_writer = BackgroundWriter(StreamSink(STDERR_DESCRIPTOR, "standard error"))
    stdout = io.TextIOWrapper(stdout_writer, errors="backslashreplace", line_buffering=True)
    stderr = io.TextIOWrapper(stderr_writer, errors="backslashreplace", line_buffering=True)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        stdout_writer.wait_until_drained()
        stderr_writer.wait_until_drained()
