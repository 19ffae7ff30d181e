"""`meshloom.train`, and what it returns."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from meshloom._checkpoint.convert import open_any, write_export
from meshloom._checkpoint.io.parallel import together
from meshloom._cluster.initialize import initialize
from meshloom._layout.mesh import Mesh
from meshloom._train.devices import AXES, mesh_left, plan_devices
from meshloom._train.export import export_of
from meshloom._train.run import Callback, Session, finished
from meshloom._train.sampling import Prompt
from meshloom._train.settings import choose, read_settings


class Run:
    """A run that has ended. It keeps the state on the devices for as long as it lives.

    Attributes:
        summary: What `meshloom train --json` prints, such as "step", "loss" and "held_out_loss".
        out: The run's folder, or None for a new model that was given none.
        model: The model, with the options that it was trained with.
        loop: The `Loop` that holds the state.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._trainer = session, session.trainer
        self.summary, self.out = session.summary, session.settings.out
        self.model, self.loop = session.trainer.network.model, session.trainer.loop

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step, as in `metrics.jsonl`."""
        if self.out is None:
            return self._session.rows
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text("utf-8").splitlines()]

    @property
    def params(self) -> Any:
        """A copy of the trained weights on the host, for `model`. Any adapters lie beside their projections."""
        return jax.device_get(self.loop.apply(self._trainer.step.weights))

    def generate(self, prompt: Prompt, *, max_tokens: int | None = None, temperature: float = 0, seed: int = 0) -> str:
        """The model's answer to a string or to messages, in its template, up to the end of its turn."""
        trainer = self._trainer
        return trainer.sampler.answer(trainer.encoder, prompt, tokens=max_tokens, temperature=temperature, seed=seed)[0]

    def export(self, folder: str | os.PathLike[str], *, to: str = "huggingface", dtype: str | None = None) -> Path:
        """Write the model for Transformers, or with `to="peft"` its adapter, as `meshloom checkpoint convert` does."""
        to = choose("to", to, ("huggingface", "peft"))
        if self.out is None:
            raise ValueError("the run has no folder to export from; give train an out=, or use meshloom.models.save")

        def write() -> None:
            if jax.process_index() == 0:
                write_export(
                    export_of(open_any(str(self.out)), to, None, dtype),
                    os.fspath(folder),
                    2**62 if to == "peft" else None,
                )

        together("an export", write)
        return Path(folder)


def train(
    data: Any = None, *, config: str | os.PathLike[str] | None = None, callback: Callback | None = None, **settings: Any
) -> Run:
    """Train or fine-tune a language model, as `meshloom train` does. A run that is in `out` resumes.

    Args:
        data: A file or a folder, or a list of them. Or a list of dicts, a Hugging Face data set or an Arrow table.
        config: A TOML file of settings, such as a run's own `run.toml`. Keywords replace those in it.
        callback: Called after each step with its metrics. If it returns a true value, the run saves and ends.
        **settings: The command's flags, with `_` for `-`, and `model` for `--from`. Some take your own objects too.
            `model` takes `(model, params)`, where the model needs only `logits(params, ids)`; `tokenizer`, one of
            Transformers'; `objective`, an `Objective`; `reward`, functions; `optimizer`, one of Optax's; `eval`,
            any data; and `mesh`, a `Mesh`.

    Returns:
        The run, with its `summary`, `metrics`, `model`, `params` and `out`, and the methods `generate` and `export`.

    Raises:
        ValueError: A setting, the model or the data is at fault, or the loss is not finite.
        KeyboardInterrupt: On Ctrl-C, once the run is saved. SIGTERM raises `SystemExit` likewise.

    Example:
        ```python
        import meshloom as ml

        sums = [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(20)]
        run = ml.train(sums, steps=2, width=8, layers=1, heads=2, out="run")
        assert len(run.metrics) == 2
        ```
    """
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of a step's metrics, not a {type(callback).__name__}")
    asked = read_settings({"data": data, **settings}, config)
    run = Run(finished(asked, mesh_for(asked.mesh), callback))
    if name := run.summary["stopped_by"]:
        raise KeyboardInterrupt if name == "SIGINT" else SystemExit(128 + signal.Signals[name])
    return run


def mesh_for(given: Mesh | str | None) -> Mesh:
    """CPU devices are made for it, unless the program has chosen their number or started JAX already."""
    if isinstance(given, Mesh):
        if "data" not in given.shape or given.shape.keys() - set(AXES):
            raise ValueError(f"training needs the mesh axis 'data', and may use {', '.join(AXES[1:])}; not {given}")
        return given
    axes, cpu_devices = plan_devices(given)
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_chosen:
        with suppress(RuntimeError):  # If it was not just too late, the next call says so again.
            initialize(cpu_devices=cpu_devices)
    initialize()
    return Mesh(mesh_left(axes, jax.device_count()))
