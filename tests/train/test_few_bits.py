"""`meshloom train` with `--quantize`, and with `--precision` in 8 bits."""

import json
import shutil

import jax
import numpy as np
import pytest
from train.helpers import RECORDS, assert_refused, checkpoints, losses, metrics, unpacked, write_lines, write_model

import meshloom as ml

pytest.importorskip("transformers")
SMALL = ("--steps", 3, "--context", 60, "--batch", 4, "--learning-rate", 0.05, "--lora", 2, "--json")
WIDE = ("notes.txt", "--width", 128, "--layers", 1, "--context", 32, "--batch", 8, "--steps", 3, "--optimizer", "sgd")


@pytest.fixture
def tune(command, folder, tmp_path):
    source = write_model(tmp_path / "model", dtype="bfloat16")
    return lambda *more: command(write_lines(folder / "chat.jsonl", RECORDS), "--from", source, *SMALL, *more)


@pytest.mark.slow
def test_a_quantized_run_is_saved_so_resumes_and_exports_what_it_trained(tune, meshloom, tmp_path):
    out, again, export = (tmp_path / name for name in ("run", "again", "export"))
    result = tune("--out", out, "--quantize", "nf4", "--mesh", "data:2", "--save-every", 2, "--precision", "float32")
    assert result.status == 0, result.errors
    saved = ml.restore(checkpoints(out)[-1])
    assert saved["params/model/layers/mlp/up_proj/weight/codes"].shape == (2, 24, 8)
    assert saved["params/model/embed_tokens/weight"].dtype.name == "bfloat16"

    assert meshloom("checkpoint", "convert", out, export, "--dtype", "float32").status == 0
    (model, params), (ids, scored) = ml.models.load(export), unpacked(export, RECORDS[-1:])
    held_out = json.loads(result.output)["held_out_loss"]
    np.testing.assert_allclose(jax.jit(model.loss)(params, ids, mask=scored), held_out, rtol=2e-5)
    assert "beside quantized weights" in "".join(
        meshloom("checkpoint", "convert", out, tmp_path / "a", "--to", "peft")[1:]
    )

    shutil.rmtree(checkpoints(shutil.copytree(out, again))[-1])
    assert_refused(meshloom("train", "--out", again, "--quantize", "int8"), "--quantize was nf4")
    assert meshloom("train", "--out", again, "--mesh", "data:2").status == 0
    assert metrics(again) == metrics(out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", pytest.param("float8", marks=pytest.mark.exhaustive)])
def test_products_in_8_bits_give_the_losses_of_one_device_and_nearly_those_of_32(command, tmp_path, kind):
    runs = {"one": (kind, "data:1"), "mesh": (kind, "data:2,model:2"), "wide": ("float32", "data:1")}
    for name, (precision, mesh) in runs.items():
        result = command(*WIDE, "--precision", precision, "--mesh", mesh, "--out", tmp_path / name)
        assert result.status == 0, result.errors
    one, mesh, wide = (np.array(losses(tmp_path / name)) for name in runs)
    np.testing.assert_allclose(mesh, one, rtol=1e-3)
    np.testing.assert_allclose(one, wide, rtol=0.02)
    assert (one != wide).all()


def test_bad_input(command, meshloom, tune, tmp_path):
    assert_refused(command("notes.txt", "--quantize", "nf4"), "needs --lora")
    assert_refused(tune("--quantize", "int4"), "int8", "nf4")
    assert_refused(tune("--precision", "int8"), "no product to do in int8")
    assert_refused(meshloom("generate", tmp_path / "model", "hello", "--precision", "int8"), "is for training")
    assert_refused(meshloom("plan", "--model", "gpt2", "--quantize", "nf4"), "needs --lora")
