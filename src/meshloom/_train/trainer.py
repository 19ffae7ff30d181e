"""A model, its data and its loop, with every default filled in."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom._checkpoint.io.parallel import together
from meshloom._compiler.backends import backend_of
from meshloom._layout.mesh import Mesh
from meshloom._loop.loop import Loop
from meshloom._train import memory, migration
from meshloom._train.auto import choose_plan
from meshloom._train.base import Base
from meshloom._train.data.encoder import Encoder
from meshloom._train.data.feeds import Prompts, RandomRows, answered
from meshloom._train.data.files import Data
from meshloom._train.data.rows import Row, arrays_of, filled_in_turn
from meshloom._train.devices import is_auto
from meshloom._train.folder import Earlier
from meshloom._train.network import Network
from meshloom._train.objectives.interface import Objective
from meshloom._train.objectives.registry import objective_of
from meshloom._train.optimizers import make_optimizer, with_optimizer_defaults
from meshloom._train.reading import data_of, make_feed
from meshloom._train.sampling import Sampler
from meshloom._train.settings import DEFAULT_SIZES, NARROW, Settings
from meshloom._train.state import Outline
from meshloom._train.step import State, Step
from meshloom.models import LoRA

_SAMPLE_CHOICES, _SAMPLE_TEMPERATURE, _SAMPLE_PROMPT = 20, 0.7, 64


class Trainer:
    """With `--mesh auto`, `mesh` gives only the devices. `stack` closes the data's files."""

    def __init__(
        self, settings: Settings, mesh: Mesh, earlier: Earlier, stack: ExitStack, say: Callable[[str], None]
    ) -> None:
        self.objective, self._earlier = objective_of(settings), earlier
        self.settings = _with_defaults(settings, self.objective)
        self.notes: list[str] = []
        """What the user should know about how the run reads its data and adapts its model."""
        if earlier.is_as_released:
            data = migration.data_of(self.settings, earlier)
        else:
            data = data_of(self.settings.data, self.settings, self.objective)
        outline = self._open_model(mesh)
        room = memory.Room.of(outline.model, mesh)
        self._read(data, Network(outline.model), room, stack)

        self.step = step = self._fitted_step(outline, room)
        self.network, self._evaluate = step.network, step.evaluate
        # Room for the most that a step may need, so that one program serves all.
        self._parts = -(-self.feed.batch * max(self.objective.samples, 1) // step.rows) if step.has_parts else 1
        may_be_narrow = not earlier.notes and outline.frozen_bytes and outline.is_narrow
        is_narrow = (
            self.base.is_stored_as(str(self.base.dtype)) if may_be_narrow else earlier.notes.get("narrow", False)
        )
        self.outline = replace(outline, is_narrow=is_narrow)

        self.plan: dict[str, Any] | None = None
        state, microbatches = self.outline.maker(step, is_resumed=bool(earlier.notes)), step.microbatches
        if is_auto(settings.mesh):
            job = step, state, step.batch([], step=1, rate=0, parts=self._parts)
            best, self.plan = choose_plan(job, self.settings, earlier.notes.get("plan"), say)
            self.loop, microbatches = Loop(step, state, plan=best), best.microbatches or 1
        else:
            self.loop = self._loop_on(mesh, state, room)
        self._rows_at_a_time = step.rows // microbatches
        if not earlier.notes and not isinstance(own := self.settings.optimizer, str):  # It may copy the weights.
            self.loop.update(lambda state: state | {"optimizer": own.init(state[step.trained])})
        self.sampler = Sampler(self.loop, self.network, step.weights, self.base.end_tokens())

    @property
    def record(self) -> dict[str, Any] | None:
        return self.base.record(self.network.model, asdict(self.step.lora) if self.step.lora else None)

    def _open_model(self, mesh: Mesh) -> Outline:
        self.base = base = Base(settings := self.settings, self._earlier.record)
        is_known = Network(base.model).family is not None
        dtype = settings.precision
        if is_known and (dtype is None or dtype in NARROW):
            own = None if isinstance(settings.model, str) else jnp.dtype(base.model.compute_dtype).name
            dtype = own or self._earlier.notes.get("activations") or memory.best_precision(base.dtype)
            settings = settings.with_defaults(precision=dtype)
        base.settings = self.settings = replace(settings, revision=base.source.revision) if base.source else settings
        self.activations, model, lora = dtype if is_known else None, base.prepared(mesh, dtype), None
        if (settings.context or 0) > Network(model).context:
            raise ValueError(f"{base.name} reads at most {model.context} tokens; lower --context to that")
        if settings.lora:
            lora = LoRA(settings.lora, settings.lora_alpha, settings.lora_dropout or 0, settings.lora_targets)
        outline = Outline(base, model, lora, self.objective.uses_reference, base.dtype in ("bfloat16", "float16"))
        if backend_of(mesh.devices.flat[0]).is_host and not is_auto(settings.mesh):
            memory.check_host(outline.weights, outline.trained_weights, outline.frozen_bytes, is_new=not settings.model)
        return replace(outline, model=replace(model, vocabulary=base.vocabulary)) if is_known else outline

    def _read(self, data: Data, network: Network, room: memory.Room, stack: ExitStack) -> None:
        settings, earlier, base = self.settings, self._earlier, self.base
        self.encoder = Encoder(base.tokenizer, self.objective, vocabulary=base.vocabulary, today=earlier.began)
        is_text = not data.has_examples and self.objective.batch_counts == "rows"
        self.at_random = earlier.notes.get("at_random", is_text and settings.model is None and not settings.epochs)
        if self.at_random and settings.epochs:
            raise ValueError("this run reads its text from random places, and has no passes to count; give --steps")
        make = partial(
            make_feed,
            data,
            encoder=self.encoder,
            reading=network.reading(room.mesh.devices.flat[0].platform),
            stack=stack,
            at_random=self.at_random,
            row_counts=partial(room.row_counts, settings.microbatches or 1),
        )
        self.feed = feed = migration.feed_of(make, settings, earlier) if earlier.is_as_released else make(settings)
        length = dict[str, Any](max_tokens=feed.max_tokens) if isinstance(feed, Prompts) else {"context": feed.context}
        self.settings = replace(settings, batch=feed.batch, **length)
        self.notes += [*data.notes, *feed.notes]

    def _fitted_step(self, outline: Outline, room: memory.Room) -> Step:
        """With the microbatches and the recomputation that make it fit."""
        settings, feed, model = self.settings, self.feed, outline.model
        rows, tokens, stages = feed.rows or feed.batch, feed.shape.tokens, room.mesh.shape.get("stage", 1)
        is_planned = is_auto(settings.mesh)
        is_free = feed.rows is None and stages == 1 and not is_planned
        is_crowded = (
            is_free and not settings.microbatches and room.prefers_recomputation(rows, tokens, outline.trained_weights)
        )
        microbatches = settings.microbatches or (room.microbatches(rows, tokens) if is_free and not is_crowded else 1)
        is_crowded |= not is_planned and room.needs_recomputation(rows // microbatches, tokens)
        if not is_planned:
            room.check_host(rows // microbatches, tokens)
        if Network(model).family and (is_crowded or self._update(outline, room) == "layerwise"):
            model = replace(model, remat=model.remat or True)
        if outline.lora and getattr(model, "experts", None):
            self.notes.append("The adapters are on attention; the experts and their router stay as they are")
        if settings.precision in NARROW and getattr(model, "experts", None):
            self.notes.append(f"The products of attention are in {settings.precision}; the experts' stay as they are")
        if stages > 1 and microbatches == 1:
            self.notes.append(f"With one microbatch the stages take turns; try --microbatches {4 * stages}")
        if rows // microbatches < room.replicas and not is_planned:
            self.notes.append(f"Some devices have no row to read; try --batch {room.replicas * microbatches}")
        return Step(
            network=Network(model),
            objective=self.objective,
            lora=outline.lora,
            optimizer=partial(make_optimizer, settings, decays_all=self._earlier.is_as_released),
            shape=feed.shape,
            rows=rows,
            has_parts=feed.rows is not None,
            microbatches=microbatches,
            seed=settings.seed or 0,
            products=NARROW.get(settings.precision or ""),
        )

    def _update(self, outline: Outline, room: memory.Room) -> str:
        is_large = not is_auto(self.settings.mesh) and room.needs_layerwise(
            outline.trained_weights, outline.frozen_bytes
        )
        return self.settings.update or ("layerwise" if is_large else "sharded")

    def _loop_on(self, mesh: Mesh, state: Callable[[], State], room: memory.Room) -> Loop:
        update, by_token = self._update(self.outline, room), None
        # Each microbatch would gather the weights again.
        if (
            not self.settings.update
            and self.step.microbatches == 1
            and room.prefers_layerwise(self.outline.trained_weights)
        ):
            update = "layerwise"
        if "seq" in mesh.shape:
            names = self.step.batch([], step=1, rate=0)["rows"].keys() - {"is_example"}
            by_token = {
                f"rows/{name}": (room.batch_axes, *[None] * self.step.has_parts, "seq") for name in sorted(names)
            }
        stays = update == "sharded" and self.outline.frozen_bytes and room.holds_gathered(self.outline.frozen_bytes)
        return Loop(
            self.step,
            state,
            mesh=mesh,
            layouts=self.network.layouts(mesh),
            batch_axis=room.batch_axes,
            batch_layouts=by_token,
            update=update,
            frozen="gathered" if stays else "sharded",
        )

    def batch(self, step: int, rate: float) -> tuple[dict[str, Any], dict[str, float]]:
        """The next one, and any metrics of its making."""
        rows, count, metrics = self.feed.take(step), None, dict[str, float]()
        if self.objective.samples:
            examples, metrics = self._sampled(rows, step)
            count = sum(int(example.texts[0].scored.sum()) for example in examples)
            if self.objective.skips_unweighted and not self.network.balance:
                examples = [example for example in examples if any(example.weights)]
            rows = filled_in_turn(examples, self.feed.shape)
        return self.step.batch(rows, step=step, rate=rate, parts=self._parts, count=count), metrics

    def _sampled(self, rows: list[Row], number: int) -> tuple[list[Any], dict[str, float]]:
        """The model's answers to the prompts, with their weights."""
        objective, feed, prompts = self.objective, self.feed, [row[0] for row in rows]
        assert isinstance(feed, Prompts)
        how = dict[str, Any](tokens=feed.max_tokens, samples=objective.samples, temperature=objective.temperature)
        made = self.sampler.sample(
            [x.texts[0].ids for x in prompts], (feed.batch, feed.longest), (self.step.seed, number), **how
        )

        def judge() -> Any:
            records = [prompt.record or {} for prompt in prompts]
            texts: Any = [[self.encoder.tokenizer.decode(self.sampler.without_end(x)) for x in group] for group in made]
            for record, group in zip(records, texts, strict=True):
                if not isinstance(record["prompt"], str):
                    group[:] = [[{"role": "assistant", "content": text}] for text in group]
            weights, metrics = objective.weigh(records, texts, made)
            return np.asarray(weights, float).tolist(), {name: float(value) for name, value in metrics.items()}

        # One process judges, since a reward need not give the same answer twice.
        weights, metrics = together("the rewards", judge if jax.process_index() == 0 else lambda: None)[0]
        groups = zip(prompts, made, weights, strict=True)
        examples = [answered(prompt, *pair) for prompt, *group in groups for pair in zip(*group, strict=True)]
        return examples, metrics | {"completion_tokens": float(np.mean([len(x) for group in made for x in group]))}

    def held_out(self) -> dict[str, float]:
        """The means of the objective's metrics, or for one that samples, of those of its judgement."""
        rows, sums, total = self.feed.held_out(), dict[str, float](), 0
        size = self.feed.batch if self.objective.samples else self._rows_at_a_time
        for start in range(0, len(rows), size):
            if self.objective.samples:
                count = len(rows[start : start + size])
                found = {
                    name: count * x for name, x in self._sampled(rows[start : start + size], 2**31 + start)[1].items()
                }
            else:
                arrays = arrays_of(rows[start : start + size], self.feed.shape, size)
                found, count = self.loop.apply(self._evaluate, arrays), self.step.count(arrays)
            sums, total = {name: sums.get(name, 0) + float(value) for name, value in found.items()}, total + count
        return {f"held_out_{name}": value / total for name, value in sums.items()}

    def sample(self) -> dict[str, str]:
        """How the model continues the start of the held-out text, and for examples that `prompt` too."""
        feed, tokenizer, rows = self.feed, self.encoder.tokenizer, self.feed.held_out()
        if not rows:
            return {}
        (ids, scored), is_text = rows[0][0].texts[0], isinstance(feed, RandomRows)
        if scored[1:].all():
            ids = ids[: min(ids.size - 1 if is_text else ids.size // 2, _SAMPLE_PROMPT)]
        elif scored.any():
            ids = ids[: scored.argmax()]
        how = dict[str, Any](
            tokens=tokenizer.sample_tokens, temperature=_SAMPLE_TEMPERATURE, top_k=_SAMPLE_CHOICES, stops=not is_text
        )
        shape = 1, ids.size
        if tokenizer.unit == "tokens":
            how["tokens"] = max(min(tokenizer.sample_tokens, self.network.context + 1 - ids.size), 1)
        if isinstance(feed, Prompts):  # The program that the run has already.
            how = dict[str, Any](
                tokens=feed.max_tokens, samples=self.objective.samples, temperature=self.objective.temperature
            )
            shape = feed.batch, feed.longest
        made = self.sampler.sample([ids], shape, (self.step.seed, 0), **how)[0][0]
        shown = {} if is_text else {"prompt": tokenizer.decode(ids.tolist())}
        return shown | {"sample": tokenizer.decode(made if is_text else self.sampler.without_end(made))}


def _with_defaults(settings: Settings, objective: Objective) -> Settings:
    """Those that need neither the model nor the data."""
    if not objective.uses_dropout and (settings.dropout or settings.lora_dropout):
        raise ValueError("this objective runs the model with no dropout; drop --dropout and --lora-dropout")
    settings = with_optimizer_defaults(settings, objective.rate).with_defaults(seed=0, lora_alpha=settings.lora)
    return settings if settings.model else settings.with_defaults(**DEFAULT_SIZES, context=32, precision="float32")
