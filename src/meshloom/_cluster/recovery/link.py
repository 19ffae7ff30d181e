"""Calls to a launcher. `multiprocessing.connection` carries them, and has each side prove the job's secret."""

import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, BinaryIO

from meshloom._cluster import wire
from meshloom._cluster.identity import Identity

PATIENCE = 60.0
_GREETING_SECONDS = 5.0

Handler = Callable[["Link", dict[str, Any]], Any]


class Refused(ConnectionError):
    """The launcher is there, and says no."""


class Link:
    """It carries JSON and bytes, and never a pickle."""

    def __init__(self, connected: socket.socket, seconds: float) -> None:
        self.is_local = connected.family == socket.AF_UNIX
        if not self.is_local:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(None)
        self._socket, self.stream = connected, Connection(os.dup(connected.fileno()))
        self.limit_waits(seconds)

    def limit_waits(self, seconds: float) -> None:
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, limit)

    def send(self, message: Any) -> None:
        self.stream.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self.receive_bytes())

    def receive_bytes(self) -> bytes:
        try:
            return self.stream.recv_bytes()
        except EOFError:
            raise ConnectionResetError("the other end has gone") from None
        except BlockingIOError:
            raise TimeoutError("the other end does not answer") from None

    def answer(self) -> Any:
        reply = self.receive()
        if "refusal" in reply:
            raise Refused(reply["refusal"])
        return reply["result"]

    def call(self, verb: str, **arguments: Any) -> Any:
        self.send({"verb": verb, **arguments})
        return self.answer()

    def send_part(self, file: BinaryIO, offset: int, size: int) -> None:
        """Bytes whose number the other end knows. They are not copied on their way to the socket."""
        while size:
            sent = os.sendfile(self._socket.fileno(), file.fileno(), offset, size)
            if not sent:
                raise ConnectionResetError("the file is shorter than was said")
            offset, size = offset + sent, size - sent

    def receive_part(self, into: memoryview) -> None:
        while into:
            count = self._socket.recv_into(into, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("the other end has gone")
            into = into[count:]

    def send_file(self, descriptor: int) -> None:
        socket.send_fds(self._socket, [b"."], [descriptor])

    def receive_file(self) -> BinaryIO:
        descriptors = socket.recv_fds(self._socket, 1, 1)[1]
        if not descriptors:
            raise ConnectionResetError("no file came")
        os.set_inheritable(descriptors[0], False)
        return open(descriptors[0], "r+b", buffering=0)

    def close(self) -> None:
        self.stream.close()
        self._socket.close()


@contextmanager
def linked(address: str, identity: Identity, seconds: float = PATIENCE) -> Iterator[Link]:
    """`address` is HOST:PORT, or that of a local socket."""
    if address.startswith(("@", "/")):
        connected = socket.socket(socket.AF_UNIX)
        try:
            connected.connect(_local_name(address))
        except OSError:
            connected.close()
            raise
    else:
        connected = socket.create_connection(wire.parse_address(address), seconds)
    link = Link(connected, seconds)
    try:
        try:
            answer_challenge(link.stream, _key(identity))
            deliver_challenge(link.stream, _key(identity))
        except (AuthenticationError, AssertionError):
            raise Refused(f"what listens at {address} is not a launcher of this job") from None
        except (EOFError, BlockingIOError):
            raise TimeoutError(f"the launcher at {address} does not answer") from None
        yield link
    finally:
        link.close()


def listen_locally(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_local_name(address))
    listener.listen(1024)
    return listener


def serve(listener: socket.socket, identity: Identity, handle: Handler) -> None:
    """Answer calls in the background, for as long as the listener is open."""

    def attend(link: Link) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError, ValueError):
            deliver_challenge(link.stream, _key(identity))
            answer_challenge(link.stream, _key(identity))
            link.limit_waits(PATIENCE)
            while True:
                message = link.receive()
                try:
                    link.send({"result": handle(link, message)})
                except Refused as refusal:
                    link.send({"refusal": str(refusal)})
        link.close()

    def accept() -> None:
        while listener.fileno() >= 0:
            try:
                link = Link(listener.accept()[0], _GREETING_SECONDS)
            except OSError:  # As when strangers have used up the descriptors. They are dropped in time.
                time.sleep(0.1)
            else:
                threading.Thread(target=attend, args=[link], daemon=True).start()

    threading.Thread(target=accept, name="meshloom-launcher", daemon=True).start()


def _local_name(address: str) -> str:
    """An at sign stands for Linux's abstract names, which leave no file behind and need no short path."""
    return "\0" + address[1:] if address.startswith("@") else address


def _key(identity: Identity) -> bytes:
    return identity.proof("launcher", "").encode()
