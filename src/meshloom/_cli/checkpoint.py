"""`meshloom checkpoint`: list, verify, compare and convert checkpoints."""

import json
import os
import re
import sys
import warnings
from enum import StrEnum
from typing import Annotated, Any, TextIO

import typer

from meshloom._base.text import printable, size_text, table_text

_Path = Annotated[str, typer.Argument(help="A checkpoint or a run's folder: local, s3:// or gs://.")]
_AnyPath = Annotated[
    str, typer.Argument(help="A checkpoint or a run, or the files of Orbax, safetensors, Keras 3 or TensorFlow.")
]
_Readable = Annotated[
    bool | None,
    typer.Option(
        "--readable-names/--raw-names",
        help="Name a TensorFlow checkpoint's arrays as ls does, or by their keys.",
        show_default="readable",
    ),
]
_Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


class _Format(StrEnum):
    meshloom = "meshloom"
    safetensors = "safetensors"
    huggingface = "huggingface"
    peft = "peft"


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="List, verify, compare and convert checkpoints.", no_args_is_help=True)
    group.callback()(_prepare)
    for command in (ls, verify, diff, convert):
        group.command()(command)
    app.add_typer(group, name="checkpoint")


def ls(path: _AnyPath, as_json: _Json = False) -> None:
    """Show a checkpoint's arrays; for a run, its steps and the arrays of the newest."""
    from meshloom._checkpoint import examine
    from meshloom._checkpoint.importers import libraries
    from meshloom._checkpoint.io.store import Folder
    from meshloom._checkpoint.run import runs

    if found := libraries.find(path):
        report = examine.describe_foreign(found.open())
    else:
        folder = Folder(path)
        candidates = runs.find(folder)
        report = runs.first_whole(candidates, examine.describe)
        if str(candidates[0]) != str(folder):
            report["checkpoints"] = [str(candidate) for candidate in reversed(candidates)]
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for note in report.get("notes", ()):
        _say(f"note: {note}", sys.stderr)
    if "checkpoints" in report:
        print("in the run:", *map(os.path.basename, report["checkpoints"]))
    _say(report["path"] + ("" if report["step"] is None else f": step {report['step']}"))
    rows = [("path", "shape", "dtype", "size")]
    for array in report["arrays"]:
        stored = "" if array["stored_dtype"] == array["dtype"] else f" as {array['stored_dtype']}"
        rows.append((array["path"], str(tuple(array["shape"])), array["dtype"] + stored, size_text(array["bytes"])))
    print(table_text(*rows))
    print(f"{_arrays(len(report['arrays']))}, {size_text(report['bytes'])}")


def verify(path: _Path, as_json: _Json = False) -> None:
    """Check every file of a checkpoint, or of each in a run. Exits with 1 if any is not whole."""
    from meshloom._checkpoint import examine
    from meshloom._checkpoint.errors import CheckpointError, bulleted
    from meshloom._checkpoint.importers import libraries
    from meshloom._checkpoint.io.store import Folder
    from meshloom._checkpoint.run import runs

    if other := libraries.find(path):
        raise CheckpointError(
            f"{other} is in the {other.format} format, and verify checks only the digests of Meshloom's own. "
            "To compare it with a copy, use `meshloom checkpoint diff`."
        )
    checked = {str(folder): examine.find_problems(folder) for folder in reversed(runs.find(Folder(path)))}
    whole = not any(checked.values())
    if as_json:
        reports = [{"path": name, "ok": not found, "problems": found} for name, found in checked.items()]
        print(json.dumps({"ok": whole, "checkpoints": reports}, indent=2))
    else:
        for name, problems in checked.items():
            _say(f"{name}: {'NOT WHOLE' if problems else 'ok'}{bulleted(problems)}")
    raise typer.Exit(0 if whole else 1)


def diff(
    first: _AnyPath,
    second: _AnyPath,
    atol: Annotated[float, typer.Option(min=0, help="Ignore differences up to this size.")] = 0.0,
    rtol: Annotated[float, typer.Option(min=0, help="Ignore this fraction of SECOND's value too.")] = 0.0,
    readable_names: _Readable = None,
    as_json: _Json = False,
) -> None:
    """Compare two checkpoints, array by array. Exits with 1 if they differ."""
    from meshloom._checkpoint.convert import check_readable_names, open_any
    from meshloom._checkpoint.examine import compare

    one, other = (open_any(path, readable_names=readable_names) for path in (first, second))
    if readable_names is not None:
        check_readable_names(one, other)
    report = compare(one.tensors, other.tensors, atol=atol, rtol=rtol)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        rows = [(change["path"], _describe_change(change)) for change in report["changed"]]
        rows += [(name, f"only in {first}") for name in report["only_in_first"]]
        rows += [(name, f"only in {second}") for name in report["only_in_second"]]
        if rows:
            print(table_text(*rows))
        print(f"{_arrays(report['same'])} the same, {len(rows)} different")
    raise typer.Exit(0 if report["equal"] else 1)


def convert(
    source: _AnyPath,
    destination: Annotated[str, typer.Argument(help="A folder, or a name that ends in .safetensors.")],
    to: Annotated[_Format | None, typer.Option(help="The format to write. Default: by the names.")] = None,
    prefix: Annotated[str | None, typer.Option(help="Take only the paths under this, and drop it.")] = None,
    separator: Annotated[str, typer.Option(help="What stands for / in the other format's names.")] = "/",
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Rename arrays, as in 'h.*.weight=h/*/kernel'. May be repeated."),
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave out the arrays that match. May be repeated.")
    ] = None,
    readable_names: _Readable = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            help="bfloat16 narrows float32. A model takes float32 and float16 too; by default, what it came in."
        ),
    ] = None,
    max_shard_size: Annotated[
        str | None,
        typer.Option(help="Split safetensors at this size, such as 500MB. Default: 5GB in a folder."),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Convert from Orbax, Keras 3 or TensorFlow, to or from safetensors, or for Transformers or PEFT."""
    from meshloom._checkpoint import convert as conversion
    from meshloom._train.export import export_of

    report = conversion.convert(
        source,
        destination,
        to=to and to.value,
        prefix=prefix,
        separator=separator,
        rename=_parse_renames(rename or [], drop or []),
        readable_names=readable_names,
        dtype=dtype,
        shard_bytes=None if max_shard_size is None else _parse_size(max_shard_size),
        exporter=export_of,
    )
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for note in report["notes"]:
        _say(f"note: {note}", sys.stderr)
    _say(f"wrote {_arrays(report['arrays'])} from {report['source']} to {destination} ({report['to']})")


def _prepare(context: typer.Context) -> None:
    # These commands only move bytes, and must not take an accelerator from a running job.
    os.environ["JAX_PLATFORMS"] = "cpu"
    context.with_resource(warnings.catch_warnings())
    warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}", sys.stderr)


def _say(text: str, file: TextIO | None = None) -> None:
    print(printable(text, keep="\n"), file=file)


def _arrays(count: int) -> str:
    return f"{count} array{'s' * (count != 1)}"


def _parse_renames(renames: list[str], drops: list[str]) -> dict[str, str | None] | None:
    rules: dict[str, str | None] = dict.fromkeys(drops)
    for text in renames:
        if text.count("=") != 1:
            raise ValueError(f"--rename takes OLD=NEW, such as 'encoder=params/encoder', not {text!r}")
        old, new = text.split("=")
        if old in rules:
            raise ValueError(f"{old!r} comes twice in --rename and --drop. Give it once.")
        rules[old] = new
    return rules or None


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    power = " KMGT".index(match[2] or " ") if match else 0
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if not size:
        raise ValueError(f"--max-shard-size must be a size such as 500MB or 2GiB, not {text!r}")
    return size


def _describe_change(change: dict[str, Any]) -> str:
    parts = [f"{key[:-1]} {change[key][0]} against {change[key][1]}" for key in ("shapes", "dtypes") if key in change]
    if "values_that_differ" in change:
        largest = change["max_difference"]
        extent = "some not finite" if largest is None else f"by up to {largest:.3g}"
        parts.append(f"{change['values_that_differ']} values differ, {extent}")
    return "; ".join(parts)
