"""DPO, GRPO and the user's own parts, through `ml.train`, against plain JAX on one device."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from train.helpers import (
    RECORDS,
    assert_refused,
    chat,
    checkpoints,
    encoder_of,
    losses,
    metrics,
    unpacked,
    write_lines,
    write_model,
)

import meshloom as ml
from meshloom._train.objectives.dpo import DPO

pytest.importorskip("transformers")

PAIRS = [{"chosen": chat(f"{n}?", " the" * n + "!"), "rejected": chat(f"{n}?", "é" * (5 - n))} for n in range(5)]
PROMPTS = [{"prompt": chat("the" * n + "?"), "wanted": n} for n in range(3)]
SGD = {
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "warmup": 0,
    "schedule": "constant",
    "clip": 0,
    "eval": "none",
    "steps": 3,
}
slow = pytest.mark.slow


def descend(source, rank, loss_at):
    """Gives each step's loss and gradient norm. `loss_at` takes the model's log-probabilities, and its first ones."""
    model, params = ml.models.load(source, stacked="gpt2" not in source.name)
    lora, optimizer = rank and ml.models.LoRA(rank), optax.sgd(0.1, momentum=0.9)
    trained = lora.init(params) if rank else params
    slots, found = optimizer.init(trained), []

    def scores(params, ids):
        return jnp.take_along_axis(jax.nn.log_softmax(model.logits(params, ids[:, :-1])), ids[:, 1:, None], 2)[..., 0]

    @jax.jit
    @jax.value_and_grad
    def both(trained, ids, *more):
        return loss_at(scores(lora.apply(params, trained) if rank else trained, ids), scores(params, ids), *more)

    def step(*batch):
        nonlocal trained, slots
        loss, grads = both(trained, *batch)
        updates, slots = optimizer.update(grads, slots)
        trained = optax.apply_updates(trained, updates)
        found.append([loss, optax.tree.norm(grads)])
        return found

    return step


def figures(run):
    return [[row["loss"], row["gradient_norm"]] for row in run.metrics]


@pytest.mark.parametrize(
    ("kind", "rank", "options"),
    [
        ("llama", 2, {"mesh": "data:3"}),
        pytest.param("qwen2", None, {"mesh": "data:1,model:3,seq:2"}, marks=slow),
        pytest.param("gpt2", None, {"mesh": "data:2", "update": "layerwise"}, marks=pytest.mark.exhaustive),
        pytest.param("mistral", 2, {"mesh": "stage:2", "microbatches": 5}, marks=slow),
        pytest.param("llama", None, {"mesh": "auto"}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
def test_dpo_has_the_formulas_losses_and_gradients(folder, tmp_path, kind, rank, options):
    source = write_model(tmp_path / kind, kind, **{"gpt2": {"dropout": 0.3}, "mistral": {"window": 9}}.get(kind, {}))
    run = ml.train(
        PAIRS, model=source, objective="dpo", beta=0.3, batch=5, lora=rank, out=tmp_path / "run", **SGD, **options
    )

    def loss(own, first, scored):
        chosen, rejected = ((own - first) * scored[:, 1:]).sum(1).reshape(-1, 2).T
        return -jax.nn.log_sigmoid(0.3 * (chosen - rejected)).mean()

    step, batch = descend(source, rank, loss), unpacked(source, PAIRS, DPO())
    np.testing.assert_allclose(figures(run), [step(*batch) for _ in range(3)][-1], rtol=1e-4, atol=1e-6)
    assert ("reference" in run.loop.state) == (rank is None) and run.metrics[-1]["accuracy"] == 1


def evenness(completion_ids, wanted, **_):
    return [np.mean(np.array(ids) % 2) * n for ids, n in zip(completion_ids, wanted, strict=True)]


@pytest.mark.parametrize(
    ("kind", "rank", "beta", "mesh"),
    [
        ("llama", 2, 0, "data:2"),
        pytest.param("gpt2", None, 0.5, "data:5", marks=slow),
        pytest.param("mixtral", None, 0.5, "data:1,expert:2,model:3", marks=slow),
    ],
)
@pytest.mark.slow
def test_grpo_has_the_formulas_losses_and_gradients_on_its_own_samples(folder, tmp_path, kind, rank, beta, mesh):
    source, calls = write_model(tmp_path / kind, kind), []

    def reward(prompts, completions, completion_ids, wanted):
        calls.append((prompts, completion_ids, evenness(completion_ids, wanted)))
        assert completions[0][0]["role"] == "assistant"
        return calls[-1][2]

    options = {"samples": 4, "max_tokens": 6, "batch": 3, "beta": beta, "lora": rank, "mesh": mesh}
    run = ml.train(PROMPTS, model=source, objective="grpo", reward=reward, out=tmp_path / "run", **SGD, **options)

    def loss(own, first, scored, advantages):
        ratio = jnp.exp(own - jax.lax.stop_gradient(own))
        terms = ratio * (beta * (jnp.exp(first - own) - (first - own) - 1) - advantages[:, None])
        return jnp.where(scored[:, 1:], terms, 0).sum() / scored.sum()

    step, encoder = descend(source, rank, loss), encoder_of(source)
    for prompts, made, rewards in calls:
        starts, groups = [encoder.prompt(prompt).tolist() for prompt in prompts], np.reshape(rewards, (3, 4))
        records = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in zip(starts, made, strict=True)]
        advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, ddof=1, keepdims=True) + 1e-4)
        expected = step(*unpacked(source, records), advantages.ravel())
    np.testing.assert_allclose(figures(run), expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose([row["reward"] for row in run.metrics], [np.mean(call[2]) for call in calls])


REWARDS = """
import os
def low(prompts, completions, completion_ids, **_):
    low.calls = getattr(low, "calls", 0) + 1
    if low.calls == int(os.environ.get("FAILING_CALL", 0)):
        return eval(os.environ["FAILURE"])
    return [sum(token < 90 for token in ids) / len(ids) for ids in completion_ids]
"""


@slow
def test_grpo_raises_a_reward_and_resumes_to_the_same_bits_after_it_fails(command, tmp_path, monkeypatch):
    (tmp_path / "rewards.py").write_text(REWARDS)
    data, source = write_lines(tmp_path / "a.jsonl", PROMPTS * 4), write_model(tmp_path / "model")
    options = (
        data,
        "--from",
        source,
        "--objective",
        "grpo",
        "--reward",
        f"{tmp_path}/rewards.py:low",
        "--max-tokens",
        4,
    )
    options += ("--steps", 30, "--learning-rate", 0.02, "--json")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert json.loads(command(*options, "--out", whole).output)["held_out_reward"] > 0.9
    assert np.mean([row["reward"] for row in metrics(whole)[:3]]) < 0.6
    monkeypatch.setenv("FAILING_CALL", "3")
    for failure, words in [
        ("1 / 0", "raised ZeroDivisionError"),
        ("[float('nan')] * 32", "gave nan"),
        ("[1]", "for each"),
    ]:
        monkeypatch.setenv("FAILURE", failure)
        assert_refused(command(*options, "--out", broken), "the reward low", words)
    assert len(metrics(broken)) == 6
    monkeypatch.delenv("FAILING_CALL")
    assert "from step 6" in command("--out", broken).errors
    assert metrics(broken) == metrics(whole)


class Bigrams:
    def logits(self, params, ids):
        return params["table"][ids]


class Doubled(ml.Objective):
    def read(self, record):
        return [{"prompt": record["q"], "completion": record["a"]}]

    def loss(self, scores):
        return {"loss": -2 * scores.log_probs, "odds": jnp.exp(scores.log_probs)}


@slow
def test_the_users_own_model_objective_optimizer_data_and_callback(folder, tmp_path):
    records, seen = [{"q": "ab", "a": "cd"}, {"q": "x", "a": "yzw"}], []
    params = {"table": np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)}
    optimizer = optax.contrib.schedule_free_adamw(0.5)  # Its state starts as a copy of the weights.
    own = {"model": (Bigrams(), params), "objective": Doubled(), "optimizer": optimizer, "eval": records[:1]}

    def callback(row):
        seen.append(row)
        return row["step"] == 7

    first = ml.train(records, **own, epochs=20, mesh="data:3", out=tmp_path, callback=callback)
    assert seen == first.metrics and first.summary["step"] == 7 and 0 < seen[0]["odds"] < seen[-1]["odds"]
    with pytest.raises(ValueError, match="was given a Python object"):
        ml.train(out=tmp_path)
    run = ml.train(records, **own, out=tmp_path)

    before, after = np.array(list(b"bcdxyzw")), np.array(list(b"cd\nyzw\n"))
    loss, slots, expected = (
        lambda p: -2 * jax.nn.log_softmax(p["table"])[before, after].mean(),
        optimizer.init(params),
        [],
    )
    both, update = jax.jit(jax.value_and_grad(loss)), jax.jit(optimizer.update)
    for _ in range(20):
        value, grads = both(params)
        updates, slots = update(grads, slots, params)
        params, expected = optax.apply_updates(params, updates), [*expected, value]
    np.testing.assert_allclose(losses(tmp_path), expected, rtol=2e-4)
    np.testing.assert_allclose(run.params["table"], params["table"], atol=1e-3)
    assert run.generate("x", max_tokens=9) == "yzw"


@slow
def test_a_models_own_dropout_is_on_and_a_resume_repeats_its_noise(folder, tmp_path):
    source = write_model(tmp_path / "gpt2", "gpt2", dropout=0.3)
    options = SGD | {"learning_rate": 1e-9, "batch": 8, "save_every": 2, "eval": RECORDS}
    run = ml.train(RECORDS, model=source, out=tmp_path / "run", **options)
    plain = jax.jit(run.model.loss)(run.params, *unpacked(source, RECORDS)[:1], mask=unpacked(source, RECORDS)[1])
    assert run.summary["held_out_loss"] == pytest.approx(float(plain), rel=1e-5)
    assert np.diff(sorted([plain, *(found := losses(run.out))])).min() > 1e-3
    shutil.rmtree(checkpoints(run.out)[-1])
    assert losses(ml.train(RECORDS, eval=RECORDS, out=run.out).out) == found


@slow
def test_a_balance_loss_is_the_whole_batchs_in_any_microbatches(folder, tmp_path):
    source, records = (
        write_model(tmp_path / "m", "mixtral", balance=0.5),
        [{"text": f"{n} and {n + 1}"} for n in range(8)],
    )
    ids = unpacked(source, records)[0][:, :8]
    model, params = ml.models.load(source)
    loss, grads = jax.jit(jax.value_and_grad(model.loss))(params, ids)
    for count in (1, 2):
        run = ml.train(records, model=source, context=17, batch=4, microbatches=count, mesh="data:2,expert:3", **SGD)
        np.testing.assert_allclose(figures(run)[0], [loss, optax.tree.norm(grads)], rtol=2e-5)
    *_, batch = run.loop.explain().compiled.input_shardings[0]
    assert any(("data", "expert") in sharding.spec for sharding in batch)
