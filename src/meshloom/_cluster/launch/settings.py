"""What the user asked of the launcher, and the environment that its ranks get."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from meshloom._cluster import environment, identity, wire
from meshloom._cluster.cpu_settings import allocator_environment
from meshloom._cluster.faults import Timeouts

_SILENCE_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: Sequence[str]
    processes: int
    hosts: int
    host_index: int
    coordinator: str | None
    max_restarts: int
    min_processes: int | None
    stall_timeout: float | None
    startup_timeout: float | None
    grace: float
    pin: bool

    @property
    def full_count(self) -> int:
        return self.hosts * self.processes

    @property
    def timeouts(self) -> Timeouts:
        return Timeouts.choose(self.stall_timeout, self.startup_timeout)

    @property
    def silence(self) -> float:
        """The seconds after which a launcher that does not answer counts as lost."""
        return min(_SILENCE_SECONDS, self.timeouts.stall)

    @property
    def is_apart(self) -> bool:
        """Launchers that never restart need not talk."""
        return self.hosts > 1 and not self.max_restarts

    @property
    def has_company(self) -> bool:
        return self.hosts > 1 and not self.is_apart

    def check(self) -> None:
        if self.host_index >= self.hosts:
            raise ValueError(f"--host-index is {self.host_index}, but must be below --hosts, {self.hosts}")
        Timeouts.choose(self.stall_timeout, self.startup_timeout)
        if self.coordinator is not None:
            wire.resolve_coordinator(wire.parse_address(self.coordinator)[0])
        elif self.hosts > 1:
            raise ValueError(
                f"--hosts {self.hosts} needs --coordinator HOST:PORT: a free port on the machine "
                "with --host-index 0, at an address that the others can reach"
            )
        if self.hosts > 1 and not os.environ.get(environment.SECRET):
            raise identity.secret_needed(f"a launch with --hosts {self.hosts}")
        if self.min_processes and not self.max_restarts:
            raise ValueError("--min-processes needs --max-restarts, since a job restarts to go on with fewer")
        if (self.min_processes or 0) > self.full_count:
            raise ValueError(f"--min-processes is {self.min_processes}, but the job has only {self.full_count} in all")

    def environment(self) -> dict[str, str]:
        """What is the same for every rank at every start."""
        defaults = {"PYTHONUNBUFFERED": "1"}
        if not environment.may_have_accelerator():
            defaults |= allocator_environment()
        ours = {
            environment.LOCAL_COUNT: self.processes,
            # Launchers on several machines have no way to agree on a secret of their own.
            environment.SECRET: identity.token() if self.hosts == 1 else None,
            environment.STALL_TIMEOUT: self.stall_timeout,
            environment.STARTUP_TIMEOUT: self.startup_timeout,
        }
        env = defaults | dict(os.environ) | {name: str(value) for name, value in ours.items() if value is not None}
        for name in (environment.MEMBER, environment.ATTEMPT):
            env.pop(name, None)
        # So that `python` and `meshloom` are the launcher's own, even if its environment is not activated.
        scripts, path = os.path.dirname(sys.executable), os.get_exec_path()
        if scripts not in path or sys.prefix != sys.base_prefix:
            env["PATH"] = os.pathsep.join([scripts, *path])
        return env
