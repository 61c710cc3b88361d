"""Exchanges frames with the validation firmware over a serial port. Every wait has a deadline."""

import errno
import os
import struct
import termios
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import serial

from qpipe.facts.board import BoardFault, Cause

_END, _ESCAPE = b"\xc0", b"\xdb"
_ESCAPED_END, _ESCAPED_ESCAPE = b"\xdb\xdc", b"\xdb\xdd"
_POLL_SECONDS = 0.05
_MOST_SECONDS = 1e6
"""`select` refuses a time that is far longer."""
_BITS_PER_BYTE = 10


class BoardError(Exception):
    def __init__(self, cause: Cause, problem: str, method: str | None = None) -> None:
        super().__init__(problem)
        self.fault = BoardFault(cause=cause, problem=problem, method=method)


def framed(data: bytes) -> bytes:
    checked = data + struct.pack("<I", zlib.crc32(data))
    return _END + checked.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(_END, _ESCAPED_END) + _END


def _unframed(frame: bytes) -> bytes | None:
    checked = frame.replace(_ESCAPED_END, _END).replace(_ESCAPED_ESCAPE, _ESCAPE)
    data = checked[:-4]
    return data if data and checked[-4:] == struct.pack("<I", zlib.crc32(data)) else None


class SerialLink:
    def __init__(self, port: str, baud: int) -> None:
        self.port, self.baud = port, baud
        self.received = 0
        """So many bytes have come in all."""
        self._pending = b""
        try:
            self._serial = serial.Serial(port, baud, timeout=_POLL_SECONDS, exclusive=True)
        except (OSError, ValueError, termios.error) as error:
            raise BoardError("port", f"cannot open {port}: {_reason(error)}") from None

    def close(self) -> None:
        with suppress(OSError, termios.error):
            self._serial.reset_output_buffer()  # or closing waits for bytes that nothing takes
        self._serial.close()

    def seconds_for(self, size: int) -> float:
        """Gives the time that so many bytes take on the line, if every one is escaped."""
        return 2 * size * _BITS_PER_BYTE / self.baud

    def send(self, data: bytes, seconds: float) -> None:
        with self._connected():
            self._serial.write_timeout = min(seconds, _MOST_SECONDS)
            self._serial.write(framed(data))

    def frames(self, seconds: float) -> Iterator[bytes | None]:
        """Yields the data of each frame that comes within the time, or None for a damaged one."""
        deadline = time.monotonic() + seconds
        while True:
            while _END in self._pending:
                frame, _, self._pending = self._pending.partition(_END)
                if frame:
                    yield _unframed(frame)
            if time.monotonic() > deadline:
                return
            with self._connected():
                data = self._serial.read(self._serial.in_waiting or 1)
            self._pending += data
            self.received += len(data)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except serial.SerialTimeoutException:
            raise BoardError("silence", f"{self.port} takes no more bytes") from None
        except (OSError, termios.error):
            raise BoardError("port", f"{self.port} was disconnected, or another program reads from it") from None


def _reason(error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number in (errno.EAGAIN, errno.EBUSY):
        return "another program is using it"
    if number:
        return os.strerror(number)
    return "it is not a serial port" if isinstance(error, serial.SerialException) else str(error)
