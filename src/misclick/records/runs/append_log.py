"""Append-only JSON Lines files. A line is committed by its newline, so readers ignore a partial write."""

import gzip
import mmap
import os
import shutil
import tempfile
import threading
import time
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Generic, TypeVar

import msgspec

from misclick.errors import InputError

Line = TypeVar("Line")
_T = TypeVar("_T")
_SYNC_SECONDS = 1.0


class _LineId(msgspec.Struct, gc=False):
    id: str | int


def list_log_files(path: Path) -> list[Path]:
    """Return the existing files of a log: the gzipped one, then the uncompressed one."""
    return [part for part in (path.with_name(f"{path.name}.gz"), path) if part.is_file()]


def encode_lines(lines: Iterable[msgspec.Struct]) -> bytes:
    return b"".join(msgspec.json.encode(line) + b"\n" for line in lines)


class LogReader(Generic[Line]):
    """Reads a log's lines by id. Only their offsets are held in memory.

    Attributes:
        end_offset: The end of the last complete line. As `start_offset`, it gives the lines appended since.
    """

    def __init__(self, path: Path, line_type: type[Line], start_offset: int = 0) -> None:
        self._path, self._decoder = path, msgspec.json.Decoder(line_type)
        self._file = _open_log(path)
        self._positions: dict[str, array[int]] = {}
        keys, position = msgspec.json.Decoder(_LineId), start_offset
        try:
            self._file.seek(start_offset)
            for line in self._file:
                if not line.endswith(b"\n"):
                    break
                if not line.isspace():
                    key = str(self._decode_line(keys, line, position).id)
                    self._positions.setdefault(key, array("q")).append(position)
                position += len(line)
        except BaseException:
            self.close()
            raise
        self.end_offset = position

    def __enter__(self) -> "LogReader[Line]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def list_ids(self) -> Iterable[str]:
        """Return the ids in order of first appearance."""
        return self._positions.keys()

    def read_lines(self, key: str) -> list[Line]:
        return [self._read_at(position) for position in self._positions.get(key, ())]

    def read_last_line(self, key: str) -> Line | None:
        return self._read_at(self._positions[key][-1]) if key in self._positions else None

    def iter_latest(self) -> Iterator[Line]:
        return (self._read_at(positions[-1]) for positions in self._positions.values())

    def iter_lines(self) -> Iterator[Line]:
        """Yield every line, in the file's order."""
        return map(self._read_at, sorted(chain.from_iterable(self._positions.values())))

    def _read_at(self, position: int) -> Line:
        self._file.seek(position)
        return self._decode_line(self._decoder, self._file.readline(), position)

    def _decode_line(self, decoder: msgspec.json.Decoder[_T], line: bytes, position: int) -> _T:
        try:
            return decoder.decode(line)
        except (ValueError, RecursionError) as error:
            line_number = 1
            self._file.seek(0)
            while self._file.tell() < position:
                self._file.readline()
                line_number += 1
            remedy = "Delete that line; running the capture again restores what it held."
            raise InputError(
                f"the line is damaged ({error})", remedy, file=self._path, line=line_number
            ) from None


def _open_log(path: Path) -> IO[bytes]:
    parts = list_log_files(path)
    if parts == [path]:
        return path.open("rb")
    if not parts:
        return Path(os.devnull).open("rb")
    # Lines are read out of order, which is slow in a gzip stream.
    concatenated = tempfile.TemporaryFile()  # noqa: SIM115
    for part in parts:
        try:
            with path.open("rb") if part == path else gzip.open(part) as file:
                shutil.copyfileobj(file, concatenated)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            concatenated.close()
            raise InputError(f"the file is damaged ({error})", "Copy it again.", file=part) from None
        if part != path:
            concatenated.truncate(concatenated.seek(_find_complete_lines_end(concatenated)))
    concatenated.seek(0)
    return concatenated


def _find_complete_lines_end(file: IO[bytes]) -> int:
    if file.seek(0, os.SEEK_END) == 0:
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        return view.rfind(b"\n") + 1


class LogWriter:
    """A thread-safe appender. The caller holds the inter-process lock."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._end_offset = _find_complete_lines_end(self._file)
        self._file.truncate(self._end_offset)
        self._lock = threading.Lock()
        self._last_sync_time = time.monotonic()

    def append(self, lines: Iterable[msgspec.Struct]) -> None:
        """Append all of `lines`, or none if the write fails. They survive a process kill once this returns."""
        data = encode_lines(lines)
        with self._lock:
            try:
                bytes_written = 0
                while bytes_written < len(data):
                    bytes_written += self._file.write(data[bytes_written:])
            except BaseException:
                self._file.truncate(self._end_offset)
                raise
            self._end_offset += len(data)
            if is_sync_due := time.monotonic() - self._last_sync_time > _SYNC_SECONDS:
                self._last_sync_time = time.monotonic()
        if is_sync_due:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._lock, self._file:
            os.fsync(self._file.fileno())
