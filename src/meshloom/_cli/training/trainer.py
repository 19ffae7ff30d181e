"""The model, its text and its loop: the part of the command that any user of the library would write."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshloom as ml
from meshloom._base.text import size_text
from meshloom._cli.training.corpus import Corpus
from meshloom._cli.training.display import Display
from meshloom._cli.training.settings import Settings
from meshloom._cli.training.text import read_text
from meshloom._cli.training.tokens import ByteTokenizer, tokenizer_for
from meshloom._cluster.environment import memory_bytes

_HELD_OUT_BATCHES = 8
_SAMPLE_WINDOW, _SAMPLE_CHOICES, _SAMPLE_TEMPERATURE = 64, 20, 0.7


def make_optimizer(name: str, rate: Any) -> optax.GradientTransformation:
    decay = {"weight_decay": 0.01}
    rule = {
        "adamw": partial(optax.adamw, b2=0.95, **decay),
        "adam": partial(optax.adam, b2=0.95),
        "adafactor": optax.adafactor,
        "lamb": partial(optax.lamb, **decay),
        "lion": partial(optax.lion, **decay),
        "muon": partial(optax.contrib.muon, **decay),
        "sgd": partial(optax.sgd, momentum=0.9),
    }[name]
    return optax.chain(optax.clip_by_global_norm(1.0), rule(rate))


def optimizer_state_on_host(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """`optimizer.init(params)` without its matrices, which all start as zeros, ever being on one device."""
    shapes = jax.eval_shape(optimizer.init, params)

    @jax.jit
    def small_leaves() -> list[jax.Array | None]:
        state = optimizer.init(jax.tree.map(lambda weight: jnp.zeros(weight.shape, weight.dtype), params))
        return [leaf if leaf.ndim < 2 else None for leaf in jax.tree.leaves(state)]

    leaves = [
        np.zeros(like.shape, like.dtype) if leaf is None else np.asarray(leaf)
        for like, leaf in zip(jax.tree.leaves(shapes), small_leaves(), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


class Trainer:
    def __init__(self, settings: Settings, mesh: ml.Mesh, display: Display) -> None:
        self.model, params = _make_model(settings)
        self.settings = settings = replace(settings, context=min(settings.context, self.model.context))
        shapes = jax.eval_shape(lambda: self.model.init(jax.random.key(0)))
        self.weights = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        if mesh.devices.flat[0].platform == "cpu":
            self._check_host_memory()

        self.tokenizer = tokenizer_for(settings.source, self.model.vocabulary)
        text = read_text(settings.texts, encoding=settings.encoding, ignore=settings.out, say=display.say)
        name = str(settings.texts[0]) if len(settings.texts) == 1 else "the text"
        self.corpus = Corpus(text, self.tokenizer, context=settings.context, name=name)

        optimizer = make_optimizer(settings.optimizer, settings.learning_rate)

        def new_state() -> dict[str, Any]:
            params = self.model.init(jax.random.key(settings.seed))
            return {"params": params, "optimizer": optimizer.init(params)}

        state: Any = new_state
        if params is not None:
            state = {"params": params, "optimizer": optimizer_state_on_host(optimizer, params)}
        by_token = {"ids": ("data", "seq")} if "seq" in mesh.shape else None
        self.loop = ml.Loop(
            self._step, state, mesh=mesh, layouts=self.model.layouts, batch_layouts=by_token, update=settings.update
        )

    def batch(self, step: int) -> dict[str, Any]:
        # The rate is an input, so that runs of any length share one compiled program.
        ids = self.corpus.batch(self.settings.seed, step, self.settings.batch)
        return {"ids": ids, "rate": np.float32(self.settings.rate(step))}

    def _step(self, state: dict[str, Any], batch: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        params, microbatches = state["params"], self.settings.microbatches
        loss, grads = ml.accumulate(self.model.loss, params, batch["ids"], microbatches=microbatches)
        optimizer = make_optimizer(self.settings.optimizer, batch["rate"])
        updates, slots = optimizer.update(grads, state["optimizer"], params)
        metrics = {"loss": loss, "gradient_norm": optax.tree.norm(grads)}
        return {"params": optax.apply_updates(params, updates), "optimizer": slots}, metrics

    def held_out_loss(self) -> float:
        def row_losses(state: dict[str, Any], batch: dict[str, Any], mask: jax.Array) -> jax.Array:
            return jax.vmap(partial(self.model.loss, state["params"]))(batch["ids"])

        size = self.settings.batch // self.settings.microbatches
        rows = self.corpus.held_out(_HELD_OUT_BATCHES * self.settings.batch)
        batches = ({"ids": rows[start : start + size]} for start in range(0, len(rows), size))
        return float(np.mean(self.loop.evaluate(row_losses, batches)))

    def sample(self) -> str:
        """How the model continues the start of the held-out text."""

        def next_logits(state: dict[str, Any], ids: jax.Array, mask: jax.Array) -> jax.Array:
            return self.model.logits(state["params"], ids)[:, -1]

        window = min(self.settings.context, _SAMPLE_WINDOW)
        ids = self.corpus.held_out(1)[0, :window].tolist()
        generator = np.random.default_rng(self.settings.seed)
        for _ in range(self.tokenizer.sample_tokens):
            logits = self.loop.evaluate(next_logits, [np.array([ids[-window:]], np.int32)])[0]
            best = np.argsort(logits)[-_SAMPLE_CHOICES:]
            odds = np.exp((logits[best] - logits.max()).astype(float) / _SAMPLE_TEMPERATURE)
            ids.append(int(generator.choice(best, p=odds / odds.sum())))
        return self.tokenizer.decode(ids[window:])

    def config(self) -> dict[str, Any]:
        """The model's `config.json`. Transformers stops generating at the end token, if there is one."""
        end = self.tokenizer.end_token
        return self.model.to_config() | {"bos_token_id": end, "eos_token_id": end}

    def _check_host_memory(self) -> None:
        """Refuse at once what the system would kill minutes later. The estimate is on the low side."""
        if not hasattr(os, "sysconf"):
            return
        settings, model = self.settings, self.model
        tokens = settings.batch // settings.microbatches * settings.context
        a_token = model.layers * (10 * model.width + model.heads * settings.context) + model.vocabulary
        needed = 4 * (3 * self.weights + tokens * a_token) // jax.process_count()
        present = memory_bytes()
        if needed > present:
            raise MemoryError(
                f"{self.weights:,} weights and {tokens:,} tokens at a time need over {size_text(needed)}, "
                f"but this machine has {size_text(present)}; raise --microbatches, or shrink the model"
            )


def _make_model(settings: Settings) -> tuple[Any, Any]:
    """The model, and its weights if they are published ones."""
    if settings.source is None:
        options: dict[str, Any] = {**settings.sizes, "compute_dtype": settings.precision}
        return ml.models.GPT2(ByteTokenizer.vocabulary, settings.context, **options), None
    model, params = ml.models.load(settings.source, compute_dtype=settings.precision)
    if not isinstance(model, ml.models.GPT2):
        raise ValueError(f"--from takes a GPT-2, such as distilbert/distilgpt2, but {settings.source} is a BERT")
    if settings.context > model.context and not settings.context_is_default:
        raise ValueError(f"{settings.source} reads at most {model.context} tokens; lower --context to that")
    return model, params
