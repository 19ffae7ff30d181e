"""The job that `meshloom plan --model` plans: clipping and AdamW, with the layers stacked."""

from typing import Any

from meshloom._train.settings import NARROW, PRECISIONS, QUANTIZATIONS, choose

_GPT2S = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
MODELS = (*_GPT2S, "llama-2-7b", "llama-3-8b", "llama-3-70b", "mixtral-8x7b")
_LLAMA_CONTEXT = 4096


def named_job(
    name: str,
    target: str,
    rows: int | None = None,
    context: int | None = None,
    precision: str | None = None,
    rank: int | None = None,
    quantize: str | None = None,
) -> dict[str, Any]:
    """Trained weights are float32. Frozen ones have the type that they are published in."""
    import jax
    import optax

    import meshloom as ml
    from meshloom._planner.targets.find import find_target

    name, kinds = choose("--model", name, MODELS), PRECISIONS | NARROW
    precision = precision and kinds[choose("--precision", precision, kinds)]
    quantize = quantize and choose("--quantize", quantize, QUANTIZATIONS)
    published = "float32" if name in _GPT2S else "bfloat16"
    options: dict[str, Any] = {"stacked": True, "compute_dtype": precision if precision in PRECISIONS else published}
    model: ml.models.GPT2 | ml.models.Llama
    if name in _GPT2S:
        model, rows = ml.models.GPT2.named(name, **options), rows or 64
    else:
        model = ml.models.Llama.named(name, **options)
        rows, context = rows or max(64, len(find_target(target).devices)), context or _LLAMA_CONTEXT
    if context is not None and context > model.context:
        raise ValueError(f"{name} reads at most {model.context} tokens; lower --context to that.")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
    lora, trained = (ml.models.LoRA(rank), "adapters") if rank else (None, "params")

    def state() -> dict[str, Any]:
        made = {"params": model.init(jax.random.key(0))}
        if lora:
            frozen = jax.tree.map(lambda x: x.astype(published), made["params"])
            adapters = jax.tree.map(jax.numpy.zeros_like, lora.init(frozen))
            made = {"params": ml.models.quantize(frozen, quantize) if quantize else frozen, "adapters": adapters}
        return made | {"optimizer": optimizer.init(made[trained])}

    def step(state: dict[str, Any], ids: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        def loss_of(weights: Any, ids: jax.Array) -> jax.Array:
            return model.loss(lora.apply(state["params"], weights) if lora else weights, ids)

        loss, grads = ml.accumulate(loss_of, state[trained], ids, microbatches=1)
        updates, slots = optimizer.update(grads, state["optimizer"], state[trained])
        return state | {trained: optax.apply_updates(state[trained], updates), "optimizer": slots}, loss

    ids = jax.ShapeDtypeStruct((rows, (context or model.context) + 1), "int32")
    return {"step": ml.low_precision(step, precision) if precision in NARROW else step, "state": state, "batch": ids}
