"""Compiled programs that the launcher keeps from one start of a job to the next.

JAX's own cache is written by one process only. And a process that has loaded a program may wait for ever for one
that compiles it. So the processes load only if all have the result of one and the same compilation.
"""

import hashlib
import json
import os
import pickle
from contextlib import suppress
from typing import Any

import jax
from jax.experimental import serialize_executable

from meshloom import _cluster
from meshloom._cluster.identity import token
from meshloom._cluster.recovery.attempt import current_attempt
from meshloom._cluster.recovery.shelf_calls import DistantShelf


class KeptProgram:
    """Compiles at its first use. If its `devices` span processes, all must call `runnable`."""

    def __init__(self, lowered: jax.stages.Lowered, devices: Any, *, calls_host: bool = False) -> None:
        attempt = current_attempt()
        self._lowered: Any = lowered
        self._compiled: jax.stages.Compiled | None = None
        self._devices, self._was_cached = list(devices), False
        # A callback is known to a program by its address.
        keeps = attempt and attempt.can_restart and not calls_host
        self._shelf = DistantShelf(attempt.shelf, attempt) if attempt and keeps else None

    def compiled(self) -> jax.stages.Compiled:
        """To look at, which one process may do alone."""
        if self._compiled is None:
            jax.monitoring.register_event_listener(self._note)
            try:
                with _cluster.compiling():
                    self._compiled = self._lowered.compile()
            finally:
                jax.monitoring.unregister_event_listener(self._note)
            self._lowered = self._lowered if self._shelf else None
        return self._compiled

    def runnable(self) -> jax.stages.Compiled:
        if self._shelf is not None:
            with _cluster.compiling():
                self._load_or_keep(self._shelf)
            self._shelf = self._lowered = None
        return self.compiled()

    def _note(self, event: str, **details: object) -> None:
        self._was_cached |= event == "/jax/compilation_cache/cache_hits"

    def _load_or_keep(self, shelf: DistantShelf) -> None:
        facts = [os.environ.get("XLA_FLAGS"), jax.process_index(), [[d.platform, d.id] for d in self._devices]]
        name = hashlib.sha256((json.dumps(facts) + self._lowered.as_text()).encode()).hexdigest()
        mark, _, data = (b"" if self._compiled else shelf.noted(name)).partition(b"\n")
        marks = [[mark.decode(), token()]]
        if len({device.process_index for device in self._devices}) > 1:
            marks = _cluster.exchange("a kept program", marks[0])
        if mark and all(theirs == mark.decode() for theirs, _ in marks):
            self._compiled = serialize_executable.deserialize_and_load(
                data, self._lowered.in_tree, self._lowered.out_tree, self._devices[0].client, self._devices
            )
            return
        compiled = self.compiled()
        if self._was_cached:  # Written out again, such a program lacks its machine code. JAX's cache has it anyway.
            return
        # JAX cannot write out every program, such as one that closes over a reference.
        with suppress(ValueError, NotImplementedError, TypeError, pickle.PicklingError, jax.errors.JaxRuntimeError):
            shelf.note(name, f"{marks[0][1]}\n".encode() + serialize_executable.serialize(compiled)[0])
