"""Hosts as network namespaces on one bridge, each with a launcher. Nothing else can be reached from them."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def isolate() -> Path:
    """Run this program again in namespaces of its own, in which it may make links and mounts. Returns a folder."""
    if "RECOVERY_FOLDER" not in os.environ:
        os.environ["RECOVERY_FOLDER"] = tempfile.mkdtemp(prefix="meshloom-recovery-")
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--mount", "--uts", *sys.orig_argv])
    shell("ip link set lo up; hostname localhost")
    return Path(os.environ["RECOVERY_FOLDER"])


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


class Hosts:
    """`number` tells this network from the others of the program."""

    def __init__(self, number: int, count: int, folder: Path, options: list, command: list, env: dict) -> None:
        self.count, self.folder, self._name = count, folder, f"n{number}"
        self._options, self._command, self._env = options, command, env
        self._holders = [subprocess.Popen(["unshare", "--net", "--uts", "sleep", "inf"]) for _ in range(count)]
        self.launchers: dict[int, subprocess.Popen] = {}
        shell(f"ip link add {self._name} type bridge; ip link set {self._name} up")
        for host, holder in enumerate(self._holders):
            while os.readlink(f"/proc/{holder.pid}/ns/uts") == os.readlink("/proc/self/ns/uts"):
                time.sleep(0.01)
            there, link, address = " ".join(self._enter(host)), f"{self._name}h{host}", f"192.0.2.{host + 1}"
            shell(
                f"ip link add {link} type veth peer name cable netns {holder.pid}; "
                f"ip link set {link} master {self._name} up; {there} ip address add {address}/24 dev cable; "
                f"{there} ip link set lo up; {there} ip link set cable up; {there} hostname {address}"
            )

    def launch(self, host: int, cores: set[int] | None = None) -> None:
        place = ["--hosts", self.count, "--host-index", host, "--coordinator", "192.0.2.1:7070"] * (self.count > 1)
        launch = [self._command[0], "-m", "meshloom", "launch", *place, *self._options, "--", *self._command]
        pinned = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
        with (self.folder / f"log-{host}").open("a") as log:
            self.launchers[host] = subprocess.Popen(
                list(map(str, [*pinned, *self._enter(host), *launch])),
                cwd=self.folder,
                env=os.environ
                | {"MESHLOOM_SECRET": str(self.folder), "HOST": str(host), "TMPDIR": str(self.folder)}
                | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def connect(self, host: int, is_connected: bool) -> None:
        """The host's own end stays up, as when a switch fails."""
        shell(f"ip link set {self._name}h{host} {f'master {self._name}' if is_connected else 'nomaster'}")

    def signal_rank(self, host: int, number: int, place: int = 0) -> None:
        with suppress(ProcessLookupError, FileNotFoundError, ValueError):
            os.kill(int((self.folder / f"pid-{host}-{place}").read_text()), number)

    def kill(self, host: int) -> None:
        self.launchers[host].send_signal(signal.SIGKILL)
        self.launchers.pop(host).wait()

    def output(self) -> str:
        return "".join(file.read_text(errors="replace") for file in sorted(self.folder.glob("log-*")))

    def close(self) -> None:
        for host in list(self.launchers):
            self.kill(host)
        for host, holder in enumerate(self._holders):
            shell(f"ip link delete {self._name}h{host}")
            holder.kill()
            holder.wait()
        shell(f"ip link delete {self._name}")

    def _enter(self, host: int) -> list[str]:
        return ["nsenter", "--target", str(self._holders[host].pid), "--net", "--uts"]
