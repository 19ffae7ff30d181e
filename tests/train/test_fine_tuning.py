"""`meshloom train` on examples and with adapters, against one device, Transformers and PEFT."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from train.helpers import (
    CHATS,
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
from meshloom._base.paths import flatten_with_paths

pytest.importorskip("transformers")

RATES = [0.5, 0.275, 0.05]


@pytest.fixture
def tune(command, folder):
    """Three steps of SGD. The six chats that are trained on fill at most four rows, so each step sees them all."""
    data = write_lines(folder / "chat.jsonl", RECORDS)

    def run(out, *more, kind="llama"):
        source = folder / kind if (folder / kind).exists() else write_model(folder / kind, kind)
        options = ("--steps", 3, "--context", 60, "--batch", 4, "--optimizer", "sgd", "--learning-rate", 0.5)
        return command(data, "--from", source, "--out", out, *options, "--save-every", 2, "--json", *more)

    return run


@pytest.fixture
def tuned(tune, folder):
    """The folder and the summary of a run with adapters, made once."""
    out, summary = folder / "tuned", folder / "tuned.json"
    if not out.exists():
        result = tune(out, "--lora", 2, "--mesh", "data:2", "--microbatches", 2)
        assert result.status == 0, result.errors
        assert "7 examples" in result.errors
        summary.write_text(result.output)
    return out, json.loads(summary.read_text())


def on_one_device(source, rank=None, stacked=True):
    """The losses of the three steps, with no packing and no microbatches; adapters are added to their weights."""
    model, params = ml.models.load(source, stacked=stacked)
    ids, scored = unpacked(source, RECORDS[:-1])

    def plus(node, change):
        if isinstance(node, list):
            return list(map(plus, node, change))
        if "lora_A" not in change:
            return node | {key: plus(node[key], change[key]) for key in change}
        product = change["lora_B"]["weight"] @ change["lora_A"]["weight"]
        return node | {"weight": node["weight"] + (product.T if isinstance(model, ml.models.GPT2) else product)}

    @jax.jit
    def step(trained, momentum, rate):
        loss, grads = jax.value_and_grad(lambda x: model.loss(plus(params, x) if rank else x, ids, mask=scored))(
            trained
        )
        scale = 1 / jax.numpy.maximum(optax.tree.norm(grads), 1)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + scale * g, momentum, grads)
        return jax.tree.map(lambda x, m: x - rate * m, trained, momentum), momentum, loss

    trained = ml.models.LoRA(rank).init(params) if rank else params
    momentum, found = jax.tree.map(np.zeros_like, trained), []
    for rate in RATES:
        trained, momentum, loss = step(trained, momentum, rate)
        found.append(loss)
    assert abs(found[2] - found[0]) > 0.05
    return found


@pytest.mark.lowest
def test_packed_rows_in_microbatches_give_the_losses_of_each_chat_alone(tuned, folder):
    out, summary = tuned
    np.testing.assert_allclose(losses(out), on_one_device(folder / "llama", rank=2), rtol=2e-5)
    assert summary["trained_weights"] == 2 * 2 * (2 * 32 + 2 * 24 + 3 * 40)
    assert summary["device_bytes"] > 4 * summary["weights"]  # The frozen weights stay gathered.
    assert summary["prompt"] == "user\n6?\nassistant\n"
    base = ml.models.load(folder / "llama", stacked=True)[1]
    saved = ml.restore(checkpoints(out)[-1])
    for path, weight in zip(*flatten_with_paths(base)[:2], strict=True):
        np.testing.assert_array_equal(saved[f"params/{path}"], weight)


def test_the_merged_export_has_the_held_out_loss_and_the_sample(meshloom, tuned, folder, tmp_path):
    out, summary = tuned
    assert meshloom("checkpoint", "convert", out, tmp_path).status == 0
    assert (tmp_path / "chat_template.jinja").read_text() == (folder / "llama" / "chat_template.jinja").read_text()
    model, params = ml.models.load(tmp_path)
    ids, scored = unpacked(tmp_path, RECORDS[-1:])
    np.testing.assert_allclose(jax.jit(model.loss)(params, ids, mask=scored), summary["held_out_loss"], rtol=2e-5)
    key = jax.random.fold_in(jax.random.key(0), 0)
    made = model.generate(params, ids[:, : scored.argmax()], 3, key=key, temperature=0.7, top_k=20)
    assert encoder_of(tmp_path).tokenizer.decode(made[0].tolist()) == summary["sample"]


def test_an_adapter_is_exported_whole(meshloom, command, tuned, tmp_path):
    out = tuned[0]
    assert_refused(meshloom("checkpoint", "convert", out, tmp_path / "a.safetensors", "--to", "peft"), "Name a folder")
    assert meshloom("checkpoint", "convert", out, tmp_path, "--to", "peft").status == 0
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    saved = ml.restore(checkpoints(out)[-1])["adapters/model/layers/mlp/up_proj/lora_B/weight"]
    np.testing.assert_array_equal(tensors["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"], saved[1])
    assert_refused(command("notes.txt", "--from", tmp_path), "export the merged model")


def test_a_run_with_adapters_resumes_to_the_same_bits_with_its_own_settings(tune, command, tuned, tmp_path):
    out = Path(shutil.copytree(tuned[0], tmp_path / "run"))
    shutil.rmtree(checkpoints(out)[-1])
    assert_refused(tune(out, "--lora", 3), "--lora was 2 and is now 3")
    assert "from step 2" in command("--out", out, "--mesh", "data:2").errors
    assert metrics(out) == metrics(tuned[0])
    np.testing.assert_equal(*(ml.restore(checkpoints(run)[-1]) for run in (out, tuned[0])))


def test_a_llama_too_large_for_the_host_is_refused_from_its_config(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ml.models.Llama.named("llama-3-70b", layers=800).to_config()))
    assert_refused(command("notes.txt", "--from", tmp_path), "this machine has", "--lora")
    assert_refused(command("notes.txt", "--from", tmp_path, "--mesh", "expert:2"), "has none")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rank", "options"),
    [
        ("mixtral", None, ("--mesh", "data:2,expert:2,model:2", "--update", "layerwise")),
        pytest.param("qwen2", 3, ("--mesh", "seq:2,model:2"), marks=pytest.mark.exhaustive),
        ("gpt2", 2, ("--mesh", "data:3,seq:2")),
    ],
)
def test_other_models_and_meshes_give_the_losses_of_one_device(tune, folder, tmp_path, kind, rank, options):
    result = tune(tmp_path, *options, *(("--lora", rank) if rank else ()), kind=kind)
    assert result.status == 0, result.errors
    np.testing.assert_allclose(losses(tmp_path), on_one_device(folder / kind, rank, kind != "gpt2"), rtol=5e-5)


def test_a_model_of_bytes_never_scores_an_answer_without_its_prompt_and_says_what_it_cut(command, tmp_path):
    pairs = [("7+7=", "14"), ("123+123=", "246"), ("1234+1234=", "2468"), ("8+8=", "16")]
    data = write_lines(tmp_path / "sums.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    sizes = ("--width", 8, "--layers", 1, "--heads", 2, "--context", 8, "--batch", 2)
    result = command(data, *sizes, "--steps", 1, "--mesh", "data:2", "--out", tmp_path / "run")
    assert "lose the end of their answer: 1 of 4" in result.errors and "no room for an answer: 1 of 4" in result.errors
    assert "Prompt:\n8+8=\n" in result.output
    model = ml.models.GPT2(256, 8, 8, 1, 2)
    ids = np.array([list(b"7+7=14\n  "), list(b"123+123=2")])
    scored = (np.arange(9) >= [[4], [8]]) & (ids != ord(" "))
    expected = jax.jit(lambda: model.loss(model.init(jax.random.key(0)), ids, mask=scored))()
    np.testing.assert_allclose(losses(tmp_path / "run"), [expected], rtol=1e-5)


def their_loss(model, tokenizer, chats):
    """The mean over the assistant's tokens, found from the tokens that open and close its turns."""
    import torch

    total = count = 0
    for messages in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        labels = torch.full_like(ids, -100)
        for turn in range(1, len(messages), 2):
            start = len(tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
            stop = ids[0].tolist().index(tokenizer.eos_token_id, start) + 1
            labels[0, start:stop] = ids[0, start:stop]
        scored = int((labels >= 0).sum())
        total, count = total + scored * model(ids, labels=labels).loss.item(), count + scored
    return total / count


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", ("--lora-alpha", 5, "--lora-targets", "q_proj,down_proj")),
        pytest.param("qwen3", ("--optimizer", "lamb", "--learning-rate", 0.05), marks=pytest.mark.exhaustive),
        ("mixtral", ()),
        ("gpt2", ()),
    ],
)
def test_transformers_and_peft_get_the_runs_losses_from_its_exports(tune, meshloom, folder, tmp_path, kind, options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    out, merged, adapter = (tmp_path / name for name in ("run", "merged", "adapter"))
    held_out = json.loads(tune(out, "--lora", 2, "--mesh", "data:2", *options, kind=kind).output)["held_out_loss"]
    assert meshloom("checkpoint", "convert", out, merged).status == 0
    assert meshloom("checkpoint", "convert", out, adapter, "--to", "peft").status == 0
    load, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained,
        transformers.AutoTokenizer.from_pretrained(merged),
    )
    base = load(folder / kind)
    assert their_loss(base, tokenizer, CHATS[:-1]) == pytest.approx(losses(out)[0], rel=2e-5)
    assert their_loss(base, tokenizer, CHATS[-1:]) != pytest.approx(held_out, rel=2e-3)
    whole, report = load(merged, output_loading_info=True)
    assert not any(report.values())
    for model in (
        whole,
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        peft.PeftModel.from_pretrained(base, adapter),
    ):
        assert their_loss(model.eval(), tokenizer, CHATS[-1:]) == pytest.approx(held_out, rel=2e-5)


@pytest.mark.download
def test_smollm2_is_adapted_to_chats_by_name(command, tmp_path):
    pairs = [("What is 12 + 345?", "It is 357."), ("List two fruits.", "Here:\n\n1. Fig\n2. Lime"), ("Hi", "Hello!")]
    data = write_lines(tmp_path / "chat.jsonl", [{"messages": chat(*pair)} for pair in pairs])
    options = (
        "--precision",
        "float32",
        "--steps",
        1,
        "--context",
        64,
        "--batch",
        2,
        "--out",
        tmp_path / "run",
        "--json",
    )
    summary = json.loads(command(data, "--from", "HuggingFaceTB/SmolLM2-135M-Instruct", "--lora", 8, *options).output)
    assert (summary["weights"], summary["trained_weights"]) == (134_515_008, 2_442_240)
    # What `their_loss` gives for the first two chats with Transformers 5.27, in float32.
    assert summary["loss"] == pytest.approx(3.127895, rel=1e-4)
    assert summary["prompt"].endswith("user\nHi\nassistant\n")
