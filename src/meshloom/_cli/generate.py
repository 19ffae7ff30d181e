"""`meshloom generate`: talk to a model, or to a run."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from meshloom._cli import options
from meshloom._cli.options import harmless, option, start
from meshloom._train.settings import read_settings


def register(app: typer.Typer) -> None:
    app.command()(generate)


def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face name, a model's folder, or a run's.")],
    prompt: Annotated[str | None, typer.Argument(help="Without it, each line that you type is a turn.")] = None,
    system: Annotated[str | None, option("Options", "A system message.")] = None,
    max_tokens: Annotated[
        int | None, option("Options", "The most to write.", min=1, metavar="N", show_default="256")
    ] = None,
    temperature: Annotated[float, option("Options", "0 gives the likeliest tokens.", min=0, metavar="X")] = 0.0,
    seed: Annotated[int, option("Options", "For sampling.", min=0, max=2**32 - 1, metavar="N")] = 0,
    mesh: Annotated[str, option("Options", "Such as model:4, for a model that one device cannot hold.")] = "data:1",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = None,
    precision: options.Precision = None,
    as_json: Annotated[bool, option("Options", "Print each answer as a line of JSON.", "--json")] = False,
) -> None:
    """Answer a prompt in the model's chat template, and stop at the end of the turn."""
    chosen = {"model": model, "revision": revision, "trust_remote_code": trust_remote_code, "precision": precision}
    settings = read_settings(options.given(chosen))
    devices = start(mesh)
    import jax

    from meshloom._train.talk import speaker

    sampler, encoder = speaker(settings, devices)
    is_chat = encoder.tokenizer.has_template
    if system is not None and not is_chat:
        raise ValueError(f"--system needs a chat template, and {model} has none; put the words in the prompt")
    messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    for turn in _lines() if prompt is None else [prompt]:
        messages.append({"role": "user", "content": turn})
        answer, is_whole = sampler.answer(
            encoder, messages if is_chat else turn, tokens=max_tokens, temperature=temperature, seed=seed
        )
        messages.append({"role": "assistant", "content": answer})
        if jax.process_index() == 0:
            print(json.dumps({"text": answer, "ended": is_whole}) if as_json else harmless(answer), flush=True)
            if is_chat and not (is_whole or as_json):
                print("note: the model had not ended its turn; raise --max-tokens for more", file=sys.stderr)


def _lines() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
