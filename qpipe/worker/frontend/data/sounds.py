"""Reads samples from WAV files. Nothing is resampled or mixed, since the device would not do it in the same way."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import soundfile

from qpipe.errors import UsageError, listing
from qpipe.text import with_folder
from qpipe.worker.frontend.data import sequences
from qpipe.worker.frontend.data.query import Query
from qpipe.worker.frontend.data.records import Array, Record

SUFFIXES = (".wav", ".wave")
_HIGHEST_PEAK = 2
_COPY_AGAIN = "copy it again, or remove it"
_LEFT_OPEN = 0x7FFF_0000
"""Programs that write to a pipe cannot know the length, and give one from here up."""


class Sounds:
    """Fits sounds to an input. Time is the axis that varies, or else the longest, and any other counts channels."""

    def __init__(self, files: list[Path], query: Query) -> None:
        self._query, self._port = query, query.ports[0]
        shape = self._port.shape
        if len(query.ports) > 1 or not shape or self._port.dtype not in ("float32", "int16", "int32"):
            takes = listing(f"{port.dtype}{port.shape}" for port in query.ports)
            raise UsageError(f"a sound fits one input of float32, int16 or int32, and the model takes {takes}")
        self._time = next((x.axis for x in reversed(self._port.varies)), shape.index(max(shape)))
        self._most = shape[self._time]
        self._least = min((x.min for x in self._port.varies if x.axis == self._time), default=self._most)
        self._require_fit(files)

    def read(self, file: Path) -> Iterator[Record]:
        """Cuts a file into consecutive samples, which are a sequence for a model with state."""
        with _opened(file) as sound:
            count, query = math.ceil(sound.frames / self._most), self._query
            if query.has_state:
                yield from sequences.marked(Record([self._window(sound, at, file)]) for at in query.in_order(count))
                return
            for index in query.candidates(count):
                is_remnant = index > 0 and (sound.frames - index * self._most) * 2 < self._most
                yield Record([self._window(sound, index, file)], is_remnant=is_remnant)

    def _window(self, sound: Any, index: int, file: Path) -> Array:
        start, dtype = index * self._most, self._port.dtype
        if sound.seekable():
            sound.seek(start)
        # libsndfile scales PCM to any type, but only rounds floats to integers.
        needs_scaling = sound.subtype in ("FLOAT", "DOUBLE") and dtype != "float32"
        frames = sound.read(self._most, "float64" if needs_scaling else dtype, always_2d=True)
        if len(frames) < min(self._most, sound.frames - start):
            raise UsageError(f"{with_folder(file)} was cut short", hint=_COPY_AGAIN)
        return self._shaped(_as_codes(frames, dtype, file) if needs_scaling else frames)

    def _shaped(self, frames: Array) -> Array:
        """Gives frames the input's shape, and pads a short file, or the end of a long one, with silence."""
        padded = np.pad(frames, ((0, max(self._least - len(frames), 0)), (0, 0)))
        others = [size for axis, size in enumerate(self._port.shape) if axis != self._time]
        return np.moveaxis(padded.reshape(len(padded), *others), 0, self._time)

    def _require_fit(self, files: list[Path]) -> None:
        query, channels = self._query, math.prod(self._port.shape) // self._most
        query.sample_rate, longest = query.data.sample_rate, (0, "")
        for file in files:
            with _opened(file) as sound:
                query.sample_rate = query.sample_rate or sound.samplerate
                longest = max(longest, (sound.frames, with_folder(file)))
                if not sound.frames:
                    raise UsageError(f"{with_folder(file)} holds no sound", hint="remove it")
                if sound.samplerate != query.sample_rate:
                    other = "the model takes" if query.data.sample_rate else f"{with_folder(files[0])} has"
                    message = (
                        f"{with_folder(file)} has a rate of {sound.samplerate:,} Hz, and {other} {query.sample_rate:,}"
                    )
                    raise UsageError(message, hint="resample it, as the device would")
                if sound.channels != channels:
                    has = f"{sound.channels} channel{'' if sound.channels == 1 else 's'}"
                    message = (
                        f'{with_folder(file)} has {has}, and "{self._port.name}" of {self._port.shape} takes {channels}'
                    )
                    hint = "mix it to that many; or if the model takes features, compute them in a `source`"
                    raise UsageError(message, hint=hint)
        # Without a stated rate, only the lengths can show a wrong one.
        if not (query.data.sample_rate or query.has_state or self._least <= longest[0] <= self._most):
            found = f"{longest[1]}, has {longest[0]:,} frames at {query.sample_rate:,} Hz"
            hint = f"if that rate is right, say so, as in {query.how_to_say('sample_rate', query.sample_rate)}"
            raise UsageError(
                f'the longest sound, {found}, and "{self._port.name}" takes {self._most:,}',
                hint=hint if len(query.key) > 1 else "give sounds of the model's rate and length",
            )


def _as_codes(frames: Array, dtype: str, file: Path) -> Array:
    """Scales floats to integers, and clips a peak that overshoots, as an editor would on saving PCM."""
    if not (peak := np.abs(frames).max()) <= _HIGHEST_PEAK:
        message = f"{with_folder(file)} has floats up to {peak:g}, where full scale is 1"
        raise UsageError(message, hint="scale it to lie between -1 and 1, or save it as PCM")
    codes = np.iinfo(dtype)
    return np.asarray((frames * -codes.min).round().clip(codes.min, codes.max), dtype)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with file.open("rb") as stream:
            if missing := _missing_bytes(stream):
                message = f"{with_folder(file)} was cut short: it lacks {missing:,} bytes that its header promises"
                raise UsageError(message, hint=_COPY_AGAIN)
            stream.seek(0)
            with soundfile.SoundFile(stream) as sound:
                yield sound
    except OSError as error:
        raise UsageError(f"cannot read the sound {with_folder(file)}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise UsageError(f"cannot read the sound {with_folder(file)}: {error.error_string}") from None


def _missing_bytes(stream: IO[bytes]) -> int:
    """Counts the bytes of sound that the header promises and the file lacks. A file of another format lacks none.

    libsndfile reads such a file without an error. Its log does mention it, but a long comment fills the log first.
    """
    end = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    if (magic := stream.read(12)[:4]) not in (b"RIFF", b"RIFX", b"RF64"):
        return 0
    order: Literal["big", "little"] = "big" if magic == b"RIFX" else "little"
    long_size = 0
    while len(header := stream.read(8)) == 8:
        name, size, start = header[:4], int.from_bytes(header[4:], order), stream.tell()
        if name == b"ds64":
            long_size = int.from_bytes(stream.read(16)[8:], order)
        if name == b"data":
            return max(0, start + (size if size < _LEFT_OPEN else long_size) - end)
        stream.seek(start + size + size % 2)
    return 0
