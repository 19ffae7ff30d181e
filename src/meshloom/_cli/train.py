"""`meshloom train`: its flags, and its summary."""

import json
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from meshloom._base.text import size_text
from meshloom._cli import options
from meshloom._cli.options import harmless, option, start
from meshloom._train.settings import DEFAULT_SIZES, LEARNING_RATES, MOST, SCHEDULES, UPDATES, read_settings


def register(app: typer.Typer) -> None:
    app.command()(train)


def _count(panel: str, name: str, help: str, default: object) -> Any:
    return option(panel, help, min=1, max=MOST[name], metavar="N", show_default=str(default))


def _number(panel: str, help: str, default: object) -> Any:
    return option(panel, help, metavar="X", show_default=str(default))


def train(
    data: options.Files = None,
    config: Annotated[Path | None, option("Options", "A TOML file of these settings. Flags replace them.")] = None,
    mesh: Annotated[
        str | None,
        option(
            "Options",
            "Such as data:4, data:2,model:2 or stage:2, or auto to plan it.",
            show_default="all accelerators, or a few CPU devices",
        ),
    ] = None,
    epochs: Annotated[float | None, _number("Options", "Passes over the data.", "3 with --from")] = None,
    steps: Annotated[int | None, _count("Options", "steps", "The step to stop at.", "600 for a new model")] = None,
    seed: Annotated[int | None, option("Options", "For weights and batches.", metavar="N", show_default="0")] = None,
    eval: Annotated[
        list[str] | None,
        option("Data", "Data to hold out, or none.", metavar="FILE", show_default="the last twentieth"),
    ] = None,
    encoding: options.Encoding = None,
    context: Annotated[
        int | None, _count("Data", "context", "The most tokens of a text.", "enough; 32 for a new model")
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = None,
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    add_tokens: options.AddTokens = None,
    dropout: Annotated[float | None, _number("Model", "Replaces the model's rates.", "the model's")] = None,
    width: Annotated[int | None, _count("Model", "width", "Of a new model.", DEFAULT_SIZES["width"])] = None,
    layers: Annotated[int | None, _count("Model", "layers", "Of a new model.", DEFAULT_SIZES["layers"])] = None,
    heads: Annotated[int | None, _count("Model", "heads", "Of a new model.", DEFAULT_SIZES["heads"])] = None,
    lora: Annotated[int | None, _count("Adapters", "lora", "Train only adapters of this rank.", "all weights")] = None,
    lora_alpha: Annotated[
        float | None, _number("Adapters", "They are scaled by this over the rank.", "the rank")
    ] = None,
    lora_dropout: Annotated[float | None, _number("Adapters", "On their inputs.", 0)] = None,
    lora_targets: Annotated[
        str | None, option("Adapters", "Such as q_proj,v_proj.", show_default="every projection")
    ] = None,
    quantize: Annotated[str | None, option("Adapters", "Hold the frozen weights in int8 or nf4.")] = None,
    objective: options.Objective = None,
    beta: Annotated[
        float | None, _number("Objective", "How near to keep to the first model.", "0.1; 0 for grpo")
    ] = None,
    reward: Annotated[
        list[str] | None, option("Objective", "For grpo. Several are added.", metavar="FILE.py:NAME")
    ] = None,
    samples: Annotated[int | None, _count("Objective", "samples", "Answers to each prompt, for grpo.", 8)] = None,
    max_tokens: Annotated[int | None, _count("Objective", "max_tokens", "The most in each of those.", 256)] = None,
    temperature: Annotated[float | None, _number("Objective", "For sampling those.", 1)] = None,
    batch: Annotated[
        int | None, _count("Training", "batch", "Rows, pairs or prompts a step, over all devices.", "by the data")
    ] = None,
    microbatches: Annotated[
        int | None, _count("Training", "microbatches", "Parts to take the batch in.", "as many as fit")
    ] = None,
    optimizer: Annotated[str | None, option("Training", f"{', '.join(LEARNING_RATES)}.", show_default="adamw")] = None,
    learning_rate: Annotated[float | None, _number("Training", "The schedule's peak.", "by optimizer")] = None,
    warmup: Annotated[float | None, _number("Training", "Steps, or below 1 a share of them.", 0.1)] = None,
    schedule: Annotated[str | None, option("Training", f"{', '.join(SCHEDULES)}.", show_default="cosine")] = None,
    weight_decay: Annotated[float | None, _number("Training", "Not of norms and biases.", 0.01)] = None,
    clip: Annotated[float | None, _number("Training", "The gradient's largest norm, or 0 for any.", 1)] = None,
    precision: Annotated[
        str | None,
        option("Training", "float32 or bfloat16; or int8 or float8 for large products.", show_default="by the chip"),
    ] = None,
    update: Annotated[
        str | None,
        option("Training", f"How the state is kept: {', '.join(UPDATES)}.", show_default="sharded, or as planned"),
    ] = None,
    check: Annotated[bool, option("Training", "First compare a step with one device's.", "--check")] = False,
    out: Annotated[
        str | None,
        option(
            "Output",
            "The run's folder. A run that is there resumes.",
            metavar="FOLDER",
            show_default="with --from, a new one in runs/",
        ),
    ] = None,
    save_every: Annotated[
        int | None, _count("Output", "save_every", "Steps between checkpoints.", "a tenth, 10 to 500")
    ] = None,
    eval_every: Annotated[
        int | None, _count("Output", "eval_every", "Steps between held-out scores.", "a quarter, 10 to 1000")
    ] = None,
    keep: Annotated[int | None, _count("Output", "keep", "Checkpoints to keep.", 3)] = None,
    tensorboard: Annotated[bool, option("Output", "Log to OUT/tensorboard too.", "--tensorboard")] = False,
    profile: Annotated[
        str | None, option("Output", "Trace these steps, such as 10-12, into OUT/profile.", metavar="STEPS")
    ] = None,
    as_json: Annotated[bool, option("Output", "Print the summary as JSON.", "--json")] = False,
) -> None:
    """Fine-tune a published model on examples, preferences or rewards, or train a small GPT-2, on a mesh of devices."""
    flags = options.given(locals(), "config", "as_json")
    settings = read_settings(flags, config)
    devices = start(settings.mesh)
    from meshloom._train.run import finished

    session = finished(settings, devices)
    summary = session.summary
    if session.leader and (as_json or not summary["stopped_by"]):
        print(json.dumps(summary, indent=2) if as_json else _summary_text(summary))
    raise typer.Exit(128 + signal.Signals[summary["stopped_by"]] if summary["stopped_by"] else 0)


def _summary_text(summary: dict[str, Any]) -> str:
    whole, held = summary["state_bytes"], summary["device_bytes"]
    scores = {name.removeprefix("held_out_"): value for name, value in summary.items() if name.startswith("held_out_")}
    lines = [
        *(f"Held-out {name.replace('_', ' ')}: {value:.3f}" for name, value in scores.items()),
        f"Memory: each device holds {size_text(held)} of the {size_text(whole)} of weights and optimizer "
        f"state, {max(0, 1 - held / whole):.0%} saved",
        *([f"Pipeline: each stage waits for {summary['bubble']:.0%} of the time"] if "bubble" in summary else []),
        *([f"Written to {summary['out']}"] if summary["out"] else []),
        *(["Prompt:", summary["prompt"].rstrip()] if "prompt" in summary else []),
        *(["Sample:", summary["sample"]] if "sample" in summary else []),
    ]
    return harmless("\n".join(lines))
