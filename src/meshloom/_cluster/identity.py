"""How a process shows that it belongs to a job, without sending the job's secret."""

import hashlib
import hmac
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from meshloom._cluster import environment


def token() -> str:
    return secrets.token_hex(16)


def digest(command: Sequence[str]) -> str:
    """Of the arguments. The program itself may be installed elsewhere on each machine."""
    return hashlib.sha256(json.dumps(command[1:]).encode()).hexdigest()


@dataclass(frozen=True)
class Identity:
    secret: str = field(repr=False)
    command: str = ""
    """A digest of what the launcher runs, for a job that has no secret."""

    @classmethod
    def of_environment(cls, job_name: str = "") -> "Identity":
        """`job_name` is a scheduler's, which tells jobs apart even if they have no secret or share one."""
        return cls(os.environ.get(environment.SECRET, "") + job_name, os.environ.get(environment.COMMAND, ""))

    def proof(self, role: str, challenge: object) -> str:
        """The role keeps one side's proof from serving as the other's."""
        return hmac.new(os.fsencode(self.secret), json.dumps([role, challenge]).encode(), "sha256").hexdigest()

    def accepts(self, role: str, challenge: object, proof: object) -> bool:
        return isinstance(proof, str) and proof.isascii() and hmac.compare_digest(proof, self.proof(role, challenge))
