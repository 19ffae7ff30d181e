"""Open the side channel in a job that JAX has already joined, by sharing its address over the devices."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from meshloom._cluster import environment, wire
from meshloom._cluster.channel import Channel
from meshloom._cluster.faults import Timeouts, within
from meshloom._cluster.identity import Identity, token
from meshloom._cluster.watch import State, activity

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def meet(timeouts: Timeouts) -> Channel:
    with within(timeouts.startup, "to reach the other processes through its devices"):
        machines, secrets = zip(*_gather([environment.machine(), token()]), strict=True)
        channel = Channel(jax.process_index(), jax.process_count(), timeouts, Identity(secrets[0]))
        address = None
        if channel.rank == 0:
            host = wire.LOOPBACK if len(set(machines)) == 1 else _own_address()
            listener = wire.listen(host)
            address = host, listener.getsockname()[1]
            channel.host(listener)
        host, port = _gather(address)[0]
    if channel.rank != 0:
        channel.join(host, port)
    channel.exchange("start-up")
    return channel


def excuse_compilations() -> None:
    """Count every compilation by XLA as one, those of the user's own `jit` functions too."""

    def begin(event: str, *_: Any, **__: Any) -> None:
        if event == _COMPILE_EVENT:
            activity.marks[threading.get_ident()] = State.COMPILING

    def end(event: str, *_: Any, **__: Any) -> None:
        if event == _COMPILE_EVENT:
            activity.marks.pop(threading.get_ident(), None)

    jax.monitoring.register_scalar_listener(begin)
    jax.monitoring.register_event_duration_secs_listener(end)


def _own_address() -> str:
    name = socket.gethostname()
    with suppress(OSError):
        if not wire.is_loopback(address := socket.gethostbyname(name)):
            return address
    return name


def _gather(value: Any) -> list[Any]:
    text = np.frombuffer(json.dumps(value).encode().ljust(512), np.uint8)
    with jax.ensure_compile_time_eval():
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(text)]
