"""What `train`, `data` and `generate` have in common."""

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshloom._base.signals import uninterrupted
from meshloom._cli.cache import cache_compilations
from meshloom._train.devices import mesh_left, plan_devices

if TYPE_CHECKING:
    from meshloom import Mesh


def option(panel: str, help: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **details)


Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILES", help="Text, JSON, CSV, Parquet or Arrow files, or folders.", show_default="Python's help"
    ),
]
Encoding = Annotated[str | None, option("Data", "Of every file that has no byte-order mark.", show_default="UTF-8")]
Model = Annotated[str | None, option("Model", "A Hugging Face name, a model's folder, or a run's.", "--from")]
TrustRemoteCode = Annotated[
    bool | None, option("Model", "Run the Python files that come with the model.", "--trust-remote-code")
]
Revision = Annotated[str | None, option("Model", "A branch, a tag or a commit on the hub.")]
Tokenizer = Annotated[str | None, option("Model", "Another model's. The tables grow to hold it.", metavar="MODEL")]
ChatTemplate = Annotated[str | None, option("Model", "A Jinja file, in place of the model's.", metavar="FILE")]
AddTokens = Annotated[list[str] | None, option("Model", "New special tokens, such as '<plan> </plan>'.")]
Objective = Annotated[
    str | None, option("Objective", "sft, dpo, grpo, or your own as FILE.py:NAME.", show_default="sft")
]
Precision = Annotated[str | None, option("Training", "Compute in float32 or bfloat16.", show_default="by the chip")]


def given(flags: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """The flags that the user gave, but for `others`."""
    # Transformers would say that it has found no PyTorch, which none of these commands needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return {name: x for name, x in flags.items() if name not in others and x is not None and x is not False and x != []}


def start(mesh: str | None) -> "Mesh":
    axes, cpu_devices = plan_devices(mesh)
    with uninterrupted():  # A Ctrl-C while a compiled module loads can crash the process.
        import jax

        import meshloom as ml
        import meshloom._train.run

    ml.initialize(cpu_devices=cpu_devices)
    cache_compilations()
    return ml.Mesh(mesh_left(axes, jax.device_count()))


def harmless(text: str) -> str:
    """A model or a file may hold any character, and a terminal would obey some of them, or fail on them."""
    shown, encoding = (
        "".join(x if x.isprintable() or x in "\n\t" or (x > "\x9f" and x.isspace()) else "?" for x in text),
        sys.stdout.encoding or "utf-8",
    )
    return shown.encode(encoding, "replace").decode(encoding)
