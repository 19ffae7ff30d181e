"""A folder on a local disk or in an object store."""

import ctypes
import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import tensorstore as ts

from meshloom._base.text import size_text
from meshloom._checkpoint.errors import CheckpointError, DamagedError

Location = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
# What pathlib makes of a URL: one slash, and after `resolve` the working folder in front.
_FLATTENED = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/(?!/)(.*)", re.DOTALL)
_EMBEDDED = re.compile(r"(.*/(?:s3|gs):)/.*", re.DOTALL)
# Enough for a manifest of ten million chunks.
MOST_FILE_BYTES = 256 << 20
# The statuses with which TensorStore reports a file that is absent or does not decode.
_DAMAGE = ("NOT_FOUND", "DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")


@cache
def context() -> ts.Context:
    # TensorStore's own limits would keep trying an unreachable store for a quarter of an hour.
    retries = {"max_retries": 8, "initial_delay": "0.5s", "max_delay": "16s"}
    return ts.Context(
        {
            "file_io_concurrency": {"limit": 16},
            # Some file systems have no locks. Each file has one writer, and is still renamed into place.
            "file_io_locking": {"mode": "none"},
            "s3_request_retries": retries,
            "gcs_request_retries": retries,
        }
    )


def is_remote(location: Location) -> bool:
    return _as_written(location).startswith(("s3://", "gs://"))


def as_named(location: Location) -> Path:
    """A local path with its last link left alone. In Hugging Face's cache, only the link has the file's suffix."""
    path = Path(_as_written(location).removeprefix("file://")).expanduser()
    return path.resolve() if path.is_dir() else path.absolute()


def _as_written(location: Location) -> str:
    """The URL that `Path("gs://bucket") / "run"` was meant to be. Any other location as it is."""
    text = os.fspath(location)
    if url := _FLATTENED.fullmatch(text):
        scheme, rest = url.groups()
        if scheme not in ("s3", "gs") and os.path.isdir(f"{scheme}:"):
            return text
        if os.path.exists(text):
            raise CheckpointError(
                f"{text!r} may mean {scheme}://{rest}, or the local folder {os.path.abspath(text)}. "
                "Pass the one that you mean as a string."
            )
        return f"{scheme}://{'/' * (scheme == 'file')}{rest}"
    if not _URL.fullmatch(text) and (path := _EMBEDDED.fullmatch(text)) and not os.path.isdir(path[1]):
        raise CheckpointError(
            f"{text!r} looks like a bucket's URL that was made into a local path, as Path.resolve does. "
            "Pass the URL as a string, such as 'gs://bucket/run'."
        )
    return text


@contextmanager
def explained(action: str, *, reading: bool = False) -> Iterator[None]:
    """Turn a storage failure into a `CheckpointError` that starts with `action`."""
    try:
        yield
    except CheckpointError:
        raise
    except (ValueError, OSError) as error:
        reason = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
        kind = DamagedError if reading and reason.startswith(_DAMAGE) else CheckpointError
        raise kind(f"{action}: {reason}") from error


class Folder:
    """Files by relative name. A write replaces a file whole or not at all, and is durable on return."""

    def __init__(self, location: Location, *, in_bulk: bool = False) -> None:
        """With `in_bulk`, on a Linux disk, writes become durable only at `flush`, all in one call."""
        text = _as_written(location)
        self._in_bulk = in_bulk and sys.platform == "linux"
        self.remote = is_remote(text)
        url = _URL.fullmatch(text)
        if not text or (url and not self.remote and url[1] != "file"):
            raise CheckpointError(f"{text!r} is not a local folder, s3://bucket/path or gs://bucket/path")
        if self.remote:
            self.location = text.rstrip("/")
        else:
            self.location = os.path.realpath(os.path.expanduser(url[2] if url else text))

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.location}/{name}")

    @property
    def parent_location(self) -> str:
        return os.path.dirname(self.location)

    @cached_property
    def parent(self) -> "Folder":
        return Folder(self.parent_location)

    @property
    def threads(self) -> int:
        """How many files to work on at once."""
        return 32 if self.remote else 16

    @cached_property
    def kvstore(self) -> ts.KvStore:
        with explained(f"cannot open {self}"):
            return ts.KvStore.open(self._spec(), context=context()).result()

    def read(self, name: str, byte_range: slice | None = None) -> bytes | None:
        result = self._fetch(name, byte_range)
        return result.value if result.state == "value" else None

    def read_small(self, name: str) -> bytes | None:
        """`read`, for a file that nobody has vouched for. TensorStore aborts if one does not fit in memory."""
        if self.is_longer(name, MOST_FILE_BYTES):
            raise DamagedError(f"{self}/{name} is damaged: it is over the limit of {size_text(MOST_FILE_BYTES)}")
        return self.read(name)

    def has(self, name: str) -> bool:
        return self.read(name, slice(0, 0)) is not None

    def revision(self, name: str) -> bytes | None:
        """What an object store changes whenever the file is replaced by another. None if it is missing."""
        result = self._fetch(name, slice(0, 0))
        return result.stamp.generation if result.state == "value" else None

    def identity(self, name: str) -> object:
        """Equal for the names of one file. On a disk, None if it is missing."""
        if self.remote:
            return f"{self}/{name}"
        with suppress(OSError):
            return os.stat(f"{self}/{name}").st_ino
        return None

    def is_longer(self, name: str, size: int) -> bool:
        """Whether the file has more than `size` bytes, found without reading them."""
        try:
            return bool(self.read(name, slice(size, size + 1)))
        except DamagedError:
            return False

    def write(self, name: str, data: bytes) -> None:
        with explained(f"cannot write {self}/{name}"):
            self.kvstore.write(name, data).result()

    def link(self, name: str, source: str) -> bool:
        """Make `name` a hard link to the file `source`, or else a copy. False if this disk has no such links.

        A link is durable once a file has been written beside it.
        """
        with explained(f"cannot link {source} into {self}"):
            try:
                os.link(source, os.path.join(self.location, name))
            except OSError as error:
                self.write(name, Path(source).read_bytes())
                # A file that has all the links it can is succeeded by its copy.
                return error.errno == errno.EMLINK
        return True

    def files(self, prefix: str) -> list[str]:
        """The files at any depth whose names start with `prefix`."""
        with explained(f"cannot list {self}"):
            return [os.fsdecode(key) for key in self.kvstore.list(_starting_with(prefix)).result()]

    def walk(self, wanted: Callable[[str], bool], depth: int) -> Iterator[str]:
        """The files, at most `depth` names deep, whose first name is `wanted`."""
        if self.remote:
            names = (file.split("/") for file in sorted(self.files("")))
            yield from ("/".join(parts) for parts in names if wanted(parts[0]) and len(parts) <= depth)
            return
        for parent, folders, files in os.walk(self.location):
            above = Path(parent).relative_to(self.location).parts
            folders[:] = sorted(name for name in folders if (above or wanted(name)) and len(above) + 1 < depth)
            yield from ("/".join((*above, name)) for name in sorted(files) if above or wanted(name))

    def subfolders(self, prefix: str) -> list[str]:
        """The folders directly inside whose names start with `prefix`. Links are not folders."""
        if self.remote:
            return sorted({name.split("/")[0] for name in self.files(prefix) if "/" in name})
        with (
            explained(f"cannot list {self}"),
            suppress(FileNotFoundError),
            os.scandir(self.location) as found,
        ):
            return sorted(
                item.name for item in found if item.name.startswith(prefix) and item.is_dir(follow_symlinks=False)
            )
        return []

    def delete_file(self, name: str) -> None:
        with explained(f"cannot delete {self}/{name}"):
            self.kvstore.write(name, None).result()

    def delete_subfolder(self, name: str) -> None:
        with explained(f"cannot delete {self}/{name}"):
            if self.remote:
                self.kvstore.delete_range(_starting_with(f"{name}/")).result()
            else:
                with suppress(FileNotFoundError):
                    shutil.rmtree(os.path.join(self.location, name))

    def create(self, name: str) -> None:
        """Make a subfolder that outlasts a power cut. An object store needs none."""
        if not self.remote:
            with explained(f"cannot create {self}"):
                _make_durably(os.path.join(self.location, name))

    def flush(self, name: str) -> None:
        """Make the folders inside a subfolder durable. A write flushes only the file's own folder."""
        if not self.remote:
            with explained(f"cannot flush {self}/{name}"):
                _flush(os.path.join(self.location, name), whole_disk=self._in_bulk)

    def remove_if_empty(self) -> None:
        if not self.remote:
            with suppress(OSError):
                os.rmdir(self.location)

    def _fetch(self, name: str, byte_range: slice | None) -> ts.KvStore.ReadResult:
        with explained(f"cannot read {self}/{name}", reading=True):
            return self.kvstore.read(name, byte_range=byte_range).result()

    def _spec(self) -> dict[str, Any]:
        if not self.remote:
            return {"driver": "file", "path": self.location.rstrip("/") + "/", "file_io_sync": not self._in_bulk}
        scheme, _, rest = self.location.partition("://")
        bucket, _, path = rest.partition("/")
        spec = {"driver": "s3" if scheme == "s3" else "gcs", "bucket": bucket, "path": path and f"{path}/"}
        if scheme == "s3":
            if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
                spec["endpoint"] = endpoint.rstrip("/")
            if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
                spec["aws_region"] = region
        return spec


def _starting_with(prefix: str) -> ts.KvStore.KeyRange:
    return ts.KvStore.KeyRange(prefix, prefix and prefix[:-1] + chr(ord(prefix[-1]) + 1))


def _make_durably(path: str) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_durably(parent)
        os.makedirs(path, exist_ok=True)
        _flush(parent)


def _flush(path: str, *, whole_disk: bool = False) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if whole_disk and ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
