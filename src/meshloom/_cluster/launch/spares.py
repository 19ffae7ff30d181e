"""The ranks of this host as processes: started afresh, or taken from the spares."""

import json
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from meshloom._cluster.launch.output import Relay
from meshloom._cluster.launch.ranks import RankProcess, share_cores
from meshloom._cluster.launch.settings import Launch


class Spares:
    """A spare never runs the user's code early, so only a command that is Python itself can have one."""

    def __init__(self, settings: Launch, env: dict[str, str], relay: Relay, folder: Path) -> None:
        self._settings, self._env, self._relay, self._listing = settings, env, relay, folder / "imports"
        self._cores = share_cores(settings.processes) if settings.pin else None
        self._python = _as_python(list(settings.command), env.get("PATH"))
        self._waiting: dict[int, tuple[RankProcess, int]] = {}
        """By place, each with the pipe that it waits on."""

    def prepare(self, listing: Path, ranks: dict[int, int]) -> None:
        """`ranks` are those that the places have now."""
        if not self._listing.exists():
            shutil.copy(listing, self._listing)
            if self._python is None:
                self._relay.say("restarts will do their imports again, since the command is not python or meshloom")
        for place in set(range(self._settings.processes)) - self._waiting.keys() if self._python else ():
            python, *arguments = self._python or []
            theirs, ours = os.pipe()
            command = [python, "-m", "meshloom._cluster.launch.spare", str(theirs), str(self._listing), *arguments]
            try:
                self._waiting[place] = self._start(place, ranks.get(place, -1), command, self._env, theirs), ours
            finally:
                os.close(theirs)

    def take(self, place: int, rank: int, variables: dict[str, str]) -> RankProcess:
        if place in self._waiting:
            process, pipe = self._waiting.pop(place)
            with suppress(BrokenPipeError), open(pipe, "wb") as file:
                # A spare that is stopped would stall the job.
                if process.status is None and not process.is_stopped:
                    file.write(json.dumps(variables).encode())
                    file.close()
                    process.rank = rank
                    return process
            process.close()
        return self._start(place, rank, list(self._settings.command), self._env | variables)

    def close(self) -> None:
        for process, pipe in self._waiting.values():
            process.close()
            os.close(pipe)

    def _start(self, place: int, rank: int, command: list[str], env: dict[str, str], *files: int) -> RankProcess:
        return RankProcess(rank, command, env, self._cores[place] if self._cores else None, self._relay, files)


def _as_python(command: list[str], path: str | None) -> list[str] | None:
    """The interpreter, and then a script, or -m or -c with theirs. None if the command is anything else."""
    program, arguments = shutil.which(command[0], path=path) or "", command[1:]
    if program == os.path.join(os.path.dirname(sys.executable), "meshloom"):
        return [sys.executable, "-m", "meshloom", *arguments]
    arguments = arguments[arguments[:1] == ["-u"] :]  # The launcher asks for that anyway.
    is_plain = arguments and (os.path.isfile(arguments[0]) or (arguments[0] in ("-m", "-c") and arguments[1:]))
    return [program, *arguments] if is_plain and re.fullmatch(r"python[\d.]*", os.path.basename(program)) else None
