"""A launcher's shelf as its ranks and those of other hosts reach it: both ends of each call."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from meshloom._cluster.identity import Identity
from meshloom._cluster.recovery.attempt import Attempt
from meshloom._cluster.recovery.link import Link, Refused, linked
from meshloom._cluster.recovery.shelf import Part, Record, Shelf, write_at

_PIECE_BYTES = 1 << 19


class DistantShelf:
    """Has the methods of `Shelf`. Only this host's hands over files, and only another's needs `read`."""

    def __init__(self, address: str, attempt: Attempt) -> None:
        self.address, self._attempt = address, attempt.name

    def add(self, part: Part, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        with self.link() as link:
            link.send({"verb": "add", "attempt": self._attempt, "part": part, "size": size})
            if link.is_local:
                link.send_file(file.fileno())
            else:
                link.send_part(file, 0, size)
            link.answer()

    def commit(self, run: str, record: Record) -> None:
        self._call("commit", run=run, record=record)

    def discard(self, run: str, from_step: int) -> None:
        self._call("discard", run=run, from_step=from_step)

    def listing(self, run: str) -> tuple[Record | None, list[Part]]:
        record, parts = self._call("listing", run=run)
        return record, [Part(*part) for part in parts]

    def open(self, part: Part) -> BinaryIO:
        return self._file("open", part=part)

    def blank(self) -> BinaryIO:
        return self._file("blank")

    def blank_bytes(self) -> int:
        return self._call("blank_bytes")

    def read(self, link: Link, part: Part, offset: int, into: memoryview) -> None:
        link.send({"verb": "read", "part": part, "offset": offset, "size": len(into)})
        link.receive_part(into)
        link.answer()

    def note(self, name: str, data: bytes) -> None:
        with self.link() as link:
            link.send({"verb": "note", "name": name})
            link.stream.send_bytes(data)
            link.answer()

    def noted(self, name: str) -> bytes:
        with self.link() as link:
            link.send({"verb": "noted", "name": name})
            data = link.receive_bytes()
            link.answer()
            return data

    def link(self) -> AbstractContextManager[Link]:
        return linked(self.address, Identity.of_environment())

    def _file(self, verb: str, **arguments: Any) -> BinaryIO:
        with self.link() as link:
            link.send({"verb": verb, **arguments})
            file = link.receive_file()
            link.answer()
            return file

    def _call(self, verb: str, **arguments: Any) -> Any:
        with self.link() as link:
            return link.call(verb, attempt=self._attempt, **arguments)


def answer(shelf: Shelf, may_write: Callable[[str], bool], link: Link, call: dict[str, Any]) -> Any:
    """An error that is no refusal ends the connection."""

    def check_attempt() -> None:
        if not may_write(call["attempt"]):
            raise Refused("the job has gone on without this process")

    match call["verb"], link.is_local:
        case "add", _:
            with link.receive_file() if link.is_local else shelf.blank() as file:
                if not link.is_local:
                    _receive_into(file, link, call["size"])
                check_attempt()
                shelf.add(Part(*call["part"]), file)
        case "listing", _:
            return shelf.listing(call["run"])
        case "read", _:
            with shelf.open(Part(*call["part"])) as file:
                link.send_part(file, call["offset"], call["size"])
        case "open", True:
            with shelf.open(Part(*call["part"])) as file:
                link.send_file(file.fileno())
        case "blank", True:
            with shelf.blank() as file:
                link.send_file(file.fileno())
        case "blank_bytes", True:
            return shelf.blank_bytes()
        case "commit", True:
            check_attempt()
            shelf.commit(call["run"], call["record"])
        case "discard", True:
            check_attempt()
            shelf.discard(call["run"], call["from_step"])
        # A note may be a program, which a rank will run. So none comes from the network.
        case "note", True:
            shelf.note(call["name"], link.receive_bytes())
        case "noted", True:
            link.stream.send_bytes(shelf.noted(call["name"]))
        case verb, _:
            raise Refused(f"there is no such call as {verb!r} here")
    return None


def _receive_into(file: BinaryIO, link: Link, size: int) -> None:
    piece = memoryview(bytearray(_PIECE_BYTES))
    for start in range(0, size, _PIECE_BYTES):
        link.receive_part(piece[: size - start])
        write_at(file, piece[: size - start], start)
    file.truncate(size)
