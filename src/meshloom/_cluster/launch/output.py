"""Relay the output of the ranks, each line tagged, with room for one progress bar."""

import os
import pty
import re
import selectors
import termios
import tty
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

_STDOUT, _STDERR = 1, 2
_ERASE_LINE = b"\r\x1b[2K"
_HIDE_CURSOR, _SHOW_CURSOR = b"\x1b[?25l", b"\x1b[?25h"
_LONGEST_LINE = 1 << 20
# A line break, a terminal control sequence, or a run of text.
_PIECE = re.compile(rb"[\r\n]|\x1b\[[0-?]*[ -/]*[@-~]|[^\r\n][^\r\n\x1b]*")
# Gloo prints this for every group of devices, and has no switch for it.
_GLOO_GREETING = re.compile(rb"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. [A-Za-z ]+: \d+\n")


@dataclass
class _Source:
    rank: Callable[[], int]
    target: int
    live: bool
    """Whether it is a terminal, whose unfinished lines show at once."""
    unfinished: bytes = b""

    @property
    def tag(self) -> bytes:
        return _tag(self.rank())


class Relay:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._bar = b""
        """The unfinished line on the terminal."""
        self._cursor_hidden = False

    def open(self, rank: Callable[[], int]) -> tuple[int, int]:
        """Descriptors for the standard output and error of a process. The caller closes them."""
        if rank() == 0 and os.isatty(_STDOUT) and os.isatty(_STDERR):
            both = self._terminal(rank, _STDERR)
            return both, os.dup(both)
        output, error = (
            self._terminal(rank, target) if rank() == 0 and os.isatty(target) else self._pipe(rank, target)
            for target in (_STDOUT, _STDERR)
        )
        return output, error

    def pump(self, timeout: float) -> bool:
        """Relay what arrives within `timeout` seconds, and return whether anything did."""
        events = self._selector.select(timeout)
        for key, _ in events:
            source, data = key.data, b""
            with suppress(OSError):  # A terminal reports its end as an error.
                data = os.read(key.fd, 1 << 16)
            if not data:
                self._finish(key)
            elif source.live:
                data = _GLOO_GREETING.sub(b"", source.unfinished + data)
                # The greeting comes in pieces, so its start is held back.
                start = data.find(b"[Gloo] ", data.rfind(b"\n") + 1)
                data, source.unfinished = (data, b"") if start < 0 else (data[:start], data[start:])
                self._draw(source, data)
            else:
                *lines, source.unfinished = _GLOO_GREETING.sub(b"", source.unfinished + data).split(b"\n")
                if len(source.unfinished) > _LONGEST_LINE:
                    lines, source.unfinished = [*lines, source.unfinished], b""
                self._print(source.target, b"".join(source.tag + line + b"\n" for line in lines))
        return bool(events)

    def drain(self, rank: Callable[[], int]) -> None:
        """Relay what a process left behind. A daemon of its own may write for ever, so this is bounded."""
        for _ in range(256):
            if not self.pump(0):
                break
        for key in list(self._selector.get_map().values()):
            if key.data.rank is rank:
                self._finish(key)

    def say(self, text: str) -> None:
        self._print(_STDERR, f"meshloom launch: {text}\n".encode(errors="replace"))

    def _pipe(self, rank: Callable[[], int], target: int) -> int:
        ours, theirs = os.pipe()
        self._selector.register(ours, selectors.EVENT_READ, _Source(rank, target, live=False))
        return theirs

    def _terminal(self, rank: Callable[[], int], target: int) -> int:
        ours, theirs = pty.openpty()
        tty.setraw(theirs)
        rows, columns = termios.tcgetwinsize(target)
        termios.tcsetwinsize(theirs, (rows or 24, max((columns or 80) - len(_tag(0)), 20)))
        self._selector.register(ours, selectors.EVENT_READ, _Source(rank, target, live=True))
        return theirs

    def _finish(self, key: selectors.SelectorKey) -> None:
        self._selector.unregister(key.fd)
        os.close(key.fd)
        source = key.data
        if source.live:
            # A rank that was killed leaves the terminal as its progress bar had it.
            newline = b"\n" * bool(self._bar or source.unfinished)
            self._draw(source, source.unfinished + newline + _SHOW_CURSOR * self._cursor_hidden)
        elif source.unfinished:
            self._print(source.target, source.tag + source.unfinished + b"\n")

    def _draw(self, source: _Source, data: bytes) -> None:
        pieces = []
        for piece in _PIECE.findall(data):
            if piece in (_HIDE_CURSOR, _SHOW_CURSOR):
                self._cursor_hidden = piece == _HIDE_CURSOR
            elif piece in b"\r\n":
                self._bar = b""
            elif self._bar:
                self._bar += piece
            elif not piece.startswith(b"\x1b["):
                self._bar = piece = source.tag + piece
            pieces.append(piece)
        _write(source.target, b"".join(pieces))

    def _print(self, target: int, lines: bytes) -> None:
        if lines and self._bar and os.isatty(target):
            lines = _ERASE_LINE + lines + self._bar
        _write(target, lines)


def _tag(rank: int) -> bytes:
    return f"[rank {rank}] ".encode() if rank >= 0 else b"[spare] "


def _write(target: int, data: bytes) -> None:
    # If the reader has gone, as after Ctrl-C in a pipeline, the ranks must still get their time to save.
    with suppress(OSError):
        while data:
            data = data[os.write(target, data) :]
