"""For the packages below the compiler, which has a record for each backend."""

from typing import Any


def is_host(holder: Any) -> bool:
    """Whether a device, a client or the name of a platform is the host's own processor."""
    return getattr(holder, "platform", holder) == "cpu"
