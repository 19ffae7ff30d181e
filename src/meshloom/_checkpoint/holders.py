"""What a checkpoint asks of the objects that hold arrays and are filled in place: variables and loops."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Self

from meshloom._checkpoint.io.renaming import Rename
from meshloom._checkpoint.io.store import Location
from meshloom._checkpoint.io.unmatched import Unmatched
from meshloom._layout.formats import Format, Placed


class MutableArray(ABC):
    """An array that is saved from, and restored into, storage that its holder keeps."""

    @property
    @abstractmethod
    def identity(self) -> Hashable | None:
        """Equal for holders that share their storage. None if it has no storage."""

    @property
    @abstractmethod
    def save_as_bf16(self) -> bool: ...

    @property
    @abstractmethod
    def origins(self) -> dict[str, Any] | None:
        """A record that the holder replaces with an empty one at every write. None if it keeps none."""

    @property
    @abstractmethod
    def format(self) -> Format:
        """The format in which `read` gives the value, and `prepare` takes it."""

    @classmethod
    @abstractmethod
    def create(cls, arrays: Sequence[Self]) -> None:
        """Make, all at once, the values that do not exist yet."""

    @abstractmethod
    def read(self) -> Placed:
        """The value, which may be a live buffer."""

    @abstractmethod
    def prepare(self, value: Placed) -> Placed:
        """What to `commit` for the array to read as `value`. This may fail, and changes nothing."""

    @abstractmethod
    def commit(self, prepared: Placed) -> "ArrayHolder":
        """Take the value, and return the leaf for the restored tree."""


# Public classes derive from these two, so their hooks are underscored and called only from here.


class ArrayHolder:
    """A pytree node that a checkpoint takes as one leaf."""

    def _mutable_array(self) -> MutableArray:
        raise NotImplementedError


class TreeHolder:
    """An object that is no pytree, but keeps one."""

    def restore(self, path: Location, *, partial: bool = False, rename: Rename | None = None) -> Unmatched:
        raise NotImplementedError

    def _checkpoint_tree(self) -> Any:
        raise NotImplementedError


def mutable_array(holder: ArrayHolder) -> MutableArray:
    return holder._mutable_array()  # noqa: SLF001


def held_tree(holder: TreeHolder) -> Any:
    """The tree to save. Its leaves that are not arrays are settings, and are left out."""
    return holder._checkpoint_tree()  # noqa: SLF001
