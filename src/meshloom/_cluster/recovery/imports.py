"""Which imports a spare may do before its script runs, and whether they then come out as the script's own would."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TypedDict

# To import one of these opens no accelerator, and does nothing that depends on the rank.
_LIBRARIES = frozenset(
    "meshloom jax jaxlib numpy scipy ml_dtypes optax flax equinox tensorstore safetensors "  # noqa: SIM905
    "transformers tokenizers huggingface_hub jinja2 pyarrow torch rich typer matplotlib".split()
)
_NO_ADVICE = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
# Nor does any of them read these until it is used.
_READ_LATER = re.compile(
    r"(MESHLOOM|NCCL|GLOO|WANDB|XLA_CLIENT|XLA_PYTHON_CLIENT)_.*|"
    r"XLA_FLAGS|PJRT_NPROC|CUDA_VISIBLE_DEVICES|TOKENIZERS_PARALLELISM|TORCHINDUCTOR_CACHE_DIR|" + _NO_ADVICE
)
_set_by_us: set[str] = set()


class Imports(TypedDict):
    modules: list[str]
    homes: dict[str, str | None]
    variables: dict[str, str]
    """Digests, since a value may be a secret."""
    excused: list[str]


@contextmanager
def excusing_variables() -> Iterator[None]:
    """Round the start of JAX, which sets the same ones again in a spare."""
    before = dict(os.environ)
    yield
    _set_by_us.update(name for name, value in os.environ.items() if before.get(name) != value)


def described() -> Imports:
    loaded = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in _LIBRARIES}
    homes = {name: getattr(module, "__file__", None) for name, module in loaded.items() if "." not in name}
    variables = {name: hashlib.sha256(os.fsencode(value)).hexdigest() for name, value in os.environ.items()}
    modules = [name for name in loaded if not name.endswith("__main__")]
    return Imports(modules=modules, homes=homes, variables=variables, excused=sorted(_set_by_us))


def repeat(theirs: Imports) -> str | None:
    """Import what a rank has. Returns why this process is then not as that one was, if it is not."""
    # The rank has shown, or hidden, whatever Transformers says as it is imported.
    is_set, os.environ[_NO_ADVICE] = _NO_ADVICE in os.environ, os.environ.get(_NO_ADVICE, "1")
    for name in theirs["modules"]:
        with suppress(
            Exception
        ):  # A library may list modules that only it can make. The script will meet a real fault.
            import_module(name)
    if not is_set:
        del os.environ[_NO_ADVICE]
    ours = described()
    for name, _ in sorted(ours["variables"].items() ^ theirs["variables"].items()):
        if name not in theirs["excused"] and not _READ_LATER.fullmatch(name):
            return f"the script changes {name}, which a library may read as it is imported. Set it before the launch"
    for name, home in theirs["homes"].items():
        if ours["homes"].get(name) != home:
            return f"the script imports {name} from a place of its own. Put that in PYTHONPATH"
    return None
