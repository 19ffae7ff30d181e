"""Addresses, and TCP connections that carry one JSON object a line."""

import errno
import ipaddress
import json
import socket
import threading
import time
from typing import Any

from meshloom._cluster.faults import Fault, HostError

Message = dict[str, Any]

LOOPBACK = "127.0.0.1"

# A machine that loses power closes no connection. Its peers notice that it acknowledges nothing.
_UNACKNOWLEDGED_MS = 10_000
# How long a name may take to appear, or a port to come free, before that counts as a mistake.
_PATIENCE = 3.0
_RETRY_PAUSE = 0.05
_LONGEST_GREETING = 4096


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":"), default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"processes exchange JSON values only, not {type(value).__name__}")


class Line:
    """One end of a connection. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
        self.socket = connection
        self.trusted = False
        """Whether the other end has shown that it is of this job. Until then it may send only a greeting."""
        self._unfinished = bytearray()
        self._sending = threading.Lock()

    def send(self, data: bytes) -> None:
        """A broken connection is left for `receive` to find."""
        with self._sending:
            try:
                self.socket.sendall(data)
            except OSError:
                return

    def receive(self) -> list[Message] | None:
        """Wait for data, and return the messages that it completes. None means that the line is dead."""
        try:
            data = self.socket.recv(1 << 16)
            self._unfinished += data
            if not self.trusted and len(self._unfinished.partition(b"\n")[0]) > _LONGEST_GREETING:
                return None
            if b"\n" not in data:
                return [] if data else None
            *lines, self._unfinished = self._unfinished.split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return None
        return messages if all(isinstance(message, dict) for message in messages) else None


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    bare = host.removeprefix("[").removesuffix("]")
    if not bare or (":" in host and bare == host) or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ValueError(
            f"the coordinator's address must be HOST:PORT with a port from 1 to 65535, "
            f"such as node0:7070 or [::1]:7070, not {text!r}"
        )
    return bare, int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str, role: str, remedy: str) -> str:
    """The IP address of `host`."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
        except (socket.gaierror, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise OSError(f"{role}, {host!r}, does not resolve ({error}). {remedy}") from None
        time.sleep(_PATIENCE / 6)


def resolve_coordinator(host: str) -> str:
    return resolve(host, "the coordinator's host name", "Check the spelling, or give its IP address.")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_for(host: str) -> str:
    """The address at which a coordinator that others call `host` should listen."""
    if host == "localhost":
        return LOOPBACK
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        # A machine often resolves its own name otherwise than its peers do.
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int = 0) -> socket.socket:
    interface = interface_for(host)
    family = socket.AF_INET6 if ":" in interface else socket.AF_INET
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return socket.create_server(
                (interface, port), family=family, backlog=4096, dualstack_ipv6=interface == "::"
            )
        except OSError as error:
            problem = f"rank 0 cannot listen at {format_address(host, port)}"
            if error.errno == errno.EADDRNOTAVAIL:
                raise OSError(
                    f"{problem}: that is not an address of its machine. "
                    "The coordinator is the machine with host index 0."
                ) from None
            if error.errno != errno.EADDRINUSE:
                raise OSError(f"{problem}: {error.strerror}") from None
            if time.monotonic() >= deadline:
                message = f"{problem}: the port is in use. Choose another."
                raise HostError(Fault("transient", [0], message)) from None
        time.sleep(_RETRY_PAUSE)


def free_port(host: str) -> int:
    with listen(host) as listener:
        return listener.getsockname()[1]


def connect(host: str, port: int, timeout: float) -> Line:
    """Keep trying, since rank 0 may start last."""
    resolve_coordinator(host)
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection = socket.create_connection((host, port), timeout=min(timeout, 5))
            # While nothing listens, the system may pick the very port that we call as our own.
            if connection.getsockname() != connection.getpeername():
                return Line(connection)
            connection.close()
        except OSError as error:
            if time.monotonic() >= deadline:
                message = (
                    f"rank 0 did not answer at {format_address(host, port)} within {timeout:g} s "
                    f"({error.strerror or error}). Check the address, the firewall, and that it has started."
                )
                raise HostError(Fault("absent", [0], message)) from None
        time.sleep(_RETRY_PAUSE)
