"""`meshloom data`: what `train` would read, and which tokens it would score."""

import json
import os
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshloom._cli import options
from meshloom._cli.options import harmless, option
from meshloom._train.settings import read_settings

if TYPE_CHECKING:
    from meshloom._train.data.encoder import Text
    from meshloom._train.overview import Overview

_BARS, _BAR_WIDTH, _MOST_CHARACTERS = 10, 40, 2000


def register(app: typer.Typer) -> None:
    app.command("data")(show)


def show(
    data: options.Files = None,
    config: Annotated[Path | None, option("Options", "A TOML file of the settings of train.")] = None,
    examples: Annotated[
        int | None, option("Options", "How many to show.", min=0, metavar="N", show_default="3; all with --json")
    ] = None,
    encoding: options.Encoding = None,
    context: Annotated[
        int | None, option("Data", "Count the examples that this would cut.", show_default="the model's")
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    add_tokens: options.AddTokens = None,
    objective: options.Objective = None,
    as_json: Annotated[bool, option("Options", "Print the ids, and which are scored, as JSON.", "--json")] = False,
) -> None:
    """Show examples as the model would read them, with the scored tokens marked, and their lengths."""
    settings = read_settings(options.given(locals(), "config", "examples", "as_json"), config)
    # It reads no weights, and must not take an accelerator from a running job.
    os.environ["JAX_PLATFORMS"] = "cpu"
    from meshloom._train.overview import overview_of

    with overview_of(settings) as overview:
        if as_json:
            _print_json(overview, examples)
        else:
            _print_text(overview, 3 if examples is None else examples)


def _counts(overview: "Overview") -> dict[str, int]:
    store = overview.store
    return {
        "count": store.count,
        "tokens": int(store.lengths.sum()),
        "scored": int(store.scored.sum()),
        "longest": int(store.lengths.max(initial=0)),
    }


def _print_json(overview: "Overview", most: int | None) -> None:
    """An entry at a time, since they may not fit in memory. A pair has two."""
    sys.stdout.write(json.dumps(_counts(overview) | {"notes": overview.notes})[:-1] + ', "examples": [')
    texts = (text for example in islice(overview.store, most) for text in example.texts)
    for number, (ids, scored) in enumerate(texts):
        sys.stdout.write("," * bool(number) + "\n" + json.dumps({"ids": ids.tolist(), "scored": scored.tolist()}))
    print("]}")


def _print_text(overview: "Overview", most: int) -> None:
    import numpy as np
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    counts, unit = _counts(overview), overview.tokenizer.unit
    for number, example in enumerate(islice(overview.store, most), 1):
        for place, text in enumerate(example.texts, 1):
            which = f", text {place}" * (len(example.texts) > 1)
            console.print(
                f"Example {number}{which}: {text.ids.size:,} {unit}, {text.scored.sum():,} scored", style="bold"
            )
            console.print(_marked(overview, text), end="\n\n")
    console.print(
        f"{counts['count']:,} examples of {counts['tokens']:,} {unit}, of which {counts['scored']:,} are [[scored]]"
    )
    if counts["count"]:
        lengths = overview.store.lengths.max(1)
        width = -(-(int(np.ptp(lengths)) + 1) // _BARS)
        heights = np.bincount((lengths - lengths.min()) // width)
        console.print(f"\nLengths, with a median of {np.median(lengths):,.0f} and at most {counts['longest']:,}:")
        for start, height in zip(range(lengths.min(), lengths.max() + 1, width), heights, strict=True):
            bar = "#" * -(-_BAR_WIDTH * height // heights.max())
            console.print(f"{start:>9,} to {start + width - 1:<9,}{bar:<{_BAR_WIDTH}} {height:,}")
    for note in overview.notes:
        console.print(harmless(note))


def _marked(overview: "Overview", text: "Text") -> Any:
    import numpy as np
    import rich.text

    cuts = np.flatnonzero(np.diff(text.scored, prepend=False, append=False))
    shown = rich.text.Text()
    for index, part in enumerate(np.split(text.ids, cuts)):
        words = harmless(overview.tokenizer.decode(part.tolist(), special=True))
        if len(words) > _MOST_CHARACTERS:
            words = f"{words[: _MOST_CHARACTERS // 2]} ... {words[-_MOST_CHARACTERS // 2 :]}"
        shown.append(f"[[{words}]]" if index % 2 else words, "green" if index % 2 else "dim")
    return shown
