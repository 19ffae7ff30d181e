"""A run from its first flags to a model that is served: its folder, its export, and runs that start from it."""

import json
import shutil
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from train.helpers import (
    RECORDS,
    assert_refused,
    chat,
    checkpoints,
    losses,
    metrics,
    unpacked,
    write_bpe,
    write_lines,
    write_model,
)

import meshloom as ml
from meshloom._train.optimizers import make_optimizer, rate_at
from meshloom._train.settings import Settings, read_settings

transformers = pytest.importorskip("transformers")

ORDERS = [{"messages": chat(f"Order {n}?", "<ok>the end")} for n in range(40)]


@pytest.fixture
def served(command, folder):
    """A run with no --out, of a model whose own end token is not its template's. Its source is then removed."""
    if not (out := folder / "runs" / "base-1").exists():
        source = write_model(folder / "base", dtype="bfloat16", end_tokens=(0,))
        (folder / "start.toml").write_text(
            'from = "base"\nlearning-rate = 1\nadd-tokens = "<ok> <a> <b> <c> <d>"\nlora = 4'
        )
        data = write_lines(folder / "orders.jsonl", ORDERS)
        result = command(data, "--config", "start.toml", "--learning-rate", 0.05, "--epochs", 8, "--precision", "fp32")
        assert "Written to runs/base-1" in result.output, result.errors
        shutil.rmtree(source)
    return out


def test_a_run_writes_its_settings_and_scores_the_held_out_examples_at_intervals(served, folder):
    written = tomllib.loads((served / "run.toml").read_text())
    assert written.items() >= {"learning-rate": 0.05, "epochs": 8, "from": str(folder / "base"), "lora": 4}.items()
    assert read_settings({"steps": 5}, served / "run.toml").given().keys() & {"steps", "epochs"} == {"steps"}
    held_out = [row["held_out_loss"] for row in metrics(served) if "held_out_loss" in row]
    assert len(held_out) == 4 and held_out[-1] < 0.2 < 3 < losses(served)[0] and len(metrics(served)) % 8 == 0


def test_an_export_has_the_end_of_turn_the_new_tokens_and_the_type_and_the_model_stops(meshloom, served, tmp_path):
    assert meshloom("checkpoint", "convert", served, tmp_path).status == 0
    config, generation = (
        json.loads((tmp_path / f"{name}.json").read_text()) for name in ("config", "generation_config")
    )
    assert config["eos_token_id"] == generation["eos_token_id"] == [2, 0]
    assert (config["dtype"], config["vocab_size"]) == ("bfloat16", 271)
    assert {x.dtype.name for x in load_file(tmp_path / "model.safetensors").values()} == {"bfloat16"}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("<ok><d>") == [266, 270]
    for model in (served, tmp_path):
        assert json.loads(meshloom("generate", model, "Order 7?", "--json").output) == {
            "text": "the end",
            "ended": True,
        }
    cut = meshloom("generate", served, "Order 7?", "--max-tokens", 2, "--mesh", "model:2")
    assert cut.output == "the\n" and "--max-tokens" in cut.errors
    assert_refused(meshloom("generate", served, "a" * 200), "reads at most 160")


def test_peft_and_transformers_serve_an_adapter_with_new_tokens(meshloom, served, folder, tmp_path):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        write_model(tmp_path / "base", dtype="bfloat16", end_tokens=(0,))
    )
    base.resize_token_embeddings(271)
    for to in ("peft", "huggingface"):
        assert meshloom("checkpoint", "convert", served, tmp_path / to, "--to", to).status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "peft")
    prompt = tokenizer.apply_chat_template(chat("Order 7?"), add_generation_prompt=True, return_tensors="pt")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "huggingface")
    for model, how in ((merged, {}), (peft.PeftModel.from_pretrained(base, tmp_path / "peft"), {"eos_token_id": 2})):
        assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20, **how)[0]).endswith(
            "\n<ok>the end<|close|>"
        )


@pytest.mark.slow
def test_a_run_starts_from_anothers_model_and_tokenizer(served, tmp_path):
    run = ml.train(ORDERS[-2:], model=served, steps=1, eval="none", precision="float32", lora=2, out=tmp_path)
    assert run.summary["loss"] == pytest.approx(metrics(served)[-1]["held_out_loss"], rel=1e-3)
    with pytest.raises(ml.CheckpointError, match="model of another run"):
        run.export(tmp_path / "adapter", to="peft")


@pytest.mark.lowest
@pytest.mark.slow
def test_a_run_keeps_the_revision_that_it_began_with(command, meshloom, hub, tmp_path):
    first, out = write_model(hub.folder / hub.main), tmp_path / "run"
    options = (write_lines(tmp_path / "a.jsonl", RECORDS), "--from", "meshloom/tiny", "--lora", 2, "--out", out)
    assert command(*options, "--steps", 2, "--save-every", 1).status == 0
    expected, hub.main = metrics(out), "b" * 40
    (write_model(hub.folder / hub.main, "qwen3", seed=1) / "chat_template.jinja").write_text("changed")
    shutil.rmtree(checkpoints(out)[-1])
    assert "from step 1" in command(*options, "--revision", "main").errors and metrics(out) == expected
    assert_refused(command(*options, "--revision", hub.main), "--revision was aaaa")
    moved = shutil.copytree(out / "checkpoints", tmp_path / "elsewhere")
    for source in (out, moved):
        assert meshloom("checkpoint", "convert", source, to := Path(f"{source}-peft"), "--to", "peft").status == 0
        assert (to / "chat_template.jinja").read_text() == (first / "chat_template.jinja").read_text()
        assert json.loads((to / "adapter_config.json").read_text())["revision"] == "a" * 40


@pytest.mark.slow
def test_a_resume_with_another_batch_ends_the_pass_with_each_example_once(folder, tmp_path):
    source, records = write_model(tmp_path / "m"), [{"prompt": "Q", "completion": f"{n:03}"} for n in range(23)]
    options = {
        "model": source,
        "learning_rate": 1e-12,
        "eval": "none",
        "epochs": 1,
        "context": 4,
        "out": tmp_path / "run",
    }
    ml.train(records, batch=4, callback=lambda row: row["step"] == 2, **options)
    run = ml.train(records, batch=6, **options)
    ids, scored = unpacked(source, records)
    expected = jax.jit(run.model.loss)(run.params, ids, mask=scored)
    assert np.average(losses(run.out), weights=[4, 4, 6, 6, 3]) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.slow
def test_frozen_weights_stay_in_bfloat16_if_that_loses_nothing_and_adapters_have_dropout(folder, tmp_path):
    options = {"lora": 2, "steps": 3, "batch": 8, "learning_rate": 0.1, "eval": "none"}
    source = write_model(tmp_path / "m", dtype="bfloat16")
    narrow, wide = (ml.train(RECORDS, model=source, precision=name, **options) for name in ("bfloat16", "float32"))
    assert narrow.summary["state_bytes"] == wide.summary["state_bytes"] < 4 * wide.summary["weights"]
    np.testing.assert_allclose(losses(narrow.out), losses(wide.out), rtol=0.01)
    noisy = ml.train(RECORDS, model=source, precision="float32", lora_dropout=0.5, **options)
    first, *others = np.abs(np.subtract(losses(noisy.out), losses(wide.out)))
    assert first < 1e-6 and min(others) > 1e-3  # The adapters start at zero.


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "linear", "warmup": 0}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "constant", "warmup": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "cosine", "warmup": 0.5}, [0.5, 1, 0.55, 0.1]),
    ],
)
def test_schedules(settings, rates):
    assert [rate_at(Settings(learning_rate=1, **settings), step, 4) for step in range(1, 5)] == pytest.approx(rates)


def test_weight_decay_spares_norms_and_biases_in_a_stack_too():
    params = ml.models.Llama(4, 4, 4, 2, 2, model_type="qwen2", stacked=True).init(jax.random.key(0))
    params = jax.tree.map(np.ones_like, params)
    optimizer = make_optimizer(Settings(optimizer="adamw", weight_decay=0.5), 1.0)
    updates = jax.jit(
        lambda: optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)[0]
    )()
    layer = jax.tree.map(np.mean, updates["model"]["layers"])
    assert (layer["self_attn"]["q_proj"], layer["input_layernorm"]) == ({"weight": -0.5, "bias": 0}, {"weight": 0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 2}, "did you mean 'epochs'"),
        ({"batch": 2.5}, "--batch must be a whole number"),
        ({"check": "yes"}, "true or false"),
        ({"optimizer": make_optimizer(Settings(optimizer="sgd"), 1.0), "clip": 1}, "put clip into it"),
        ({"objective": len}, "must be a meshloom.Objective"),
    ],
)
def test_a_bad_keyword_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ml.train(**settings)


@pytest.mark.slow
def test_a_larger_tokenizer_grows_the_tables_with_their_mean_and_a_foreign_one_is_refused(folder, tmp_path):
    source, options = write_model(tmp_path / "m", "qwen2"), {"steps": 1, "learning_rate": 1e-12, "eval": "none"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([f"word{n}" for n in range(9)])
    run, before = (
        ml.train([{"text": "a word8"}], model=source, tokenizer=tokenizer, **options),
        ml.models.load(source)[1],
    )
    head = before["lm_head"]["weight"]
    np.testing.assert_allclose(
        run.params["lm_head"]["weight"], [*head, *[head.mean(0)] * (len(tokenizer) - 270)], atol=1e-6
    )
    write_bpe(other := tmp_path / "other", ["a"], [], False)
    (other / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="another id"):
        ml.train(RECORDS, model=source, tokenizer=other, **options)


@pytest.mark.slow
def test_a_run_with_no_checkpoint_starts_again_as_it_was_and_the_users_own_settings_file_stays(command, tmp_path):
    options = ("notes.txt", "--width", 8, "--layers", 1, "--steps", 2, "--batch", 2, "--mesh", "data:1")
    assert command(*options, "--out", tmp_path).status == 0
    expected = metrics(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert command("--out", tmp_path, "--mesh", "data:1").status == 0 and metrics(tmp_path) == expected
    (tmp_path / "run.toml").write_text("steps = 3  # Mine.")
    assert "from step 2" in command("--config", tmp_path / "run.toml", "--out", tmp_path, "--mesh", "data:1").errors
    assert (tmp_path / "run.toml").read_text() == "steps = 3  # Mine." and (tmp_path / "run.used.toml").exists()
