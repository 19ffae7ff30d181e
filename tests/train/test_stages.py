"""`meshloom train` with a `stage` axis, and the options that go with microbatches."""

import json
import shutil

import jax
import numpy as np
import pytest
from train.helpers import CHATS, assert_refused, checkpoints, losses, write_lines, write_model

import meshloom as ml
from meshloom._train.trainer import Trainer

SMALL = ("notes.txt", "--width", 16, "--layers", 3, "--heads", 2, "--context", 8, "--batch", 6)
STEPS = ("--steps", 4, "--save-every", 2, "--optimizer", "sgd", "--json")


def exported(meshloom, out, *options):
    folder = out.with_name(f"{out.name}-export")
    assert meshloom("checkpoint", "convert", out, folder, *options).status == 0
    return ml.restore(next(folder.glob("*.safetensors")))


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-6), ours, theirs)


@pytest.mark.slow
def test_stages_train_as_one_device_does_and_resume_and_export_without_them(command, meshloom, tmp_path):
    alone, staged = tmp_path / "alone", tmp_path / "staged"
    first = command(*SMALL, *STEPS, "--mesh", "data:1", "--out", alone)
    second = command(*SMALL, *STEPS, "--mesh", "data:2,stage:2", "--microbatches", 3, "--out", staged)
    expected, summary = json.loads(first.output), json.loads(second.output)
    np.testing.assert_allclose(losses(staged), losses(alone), rtol=1e-5)
    assert summary["held_out_loss"] == pytest.approx(expected["held_out_loss"], rel=1e-5)
    assert summary["bubble"] == pytest.approx(1 / 4) and "bubble" not in expected

    shutil.rmtree(checkpoints(staged)[-1])
    assert "from step 2" in command(*SMALL, *STEPS, "--mesh", "data:1", "--out", staged).errors
    np.testing.assert_allclose(losses(staged), losses(alone), rtol=1e-5)
    assert_same_tensors(exported(meshloom, staged), exported(meshloom, alone))
    assert_refused(command(*SMALL, *STEPS, "--mesh", "stage:2", "--out", alone), "began with no 'stage'", "--from")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param("gpt2", marks=pytest.mark.exhaustive), "llama"])
def test_adapters_go_through_stages(command, meshloom, tmp_path, kind):
    pytest.importorskip("transformers")
    data = write_lines(tmp_path / "chat.jsonl", [{"messages": messages} for messages in CHATS])
    options = (data, "--from", write_model(tmp_path / kind, kind), "--lora", 2, "--context", 64, *STEPS)
    alone, staged = tmp_path / "alone", tmp_path / "staged"
    assert command(*options, "--mesh", "data:1", "--batch", 6, "--out", alone).status == 0
    result = command(*options, "--mesh", "stage:2", "--microbatches", 3, "--batch", 6, "--out", staged)
    assert json.loads(result.output)["bubble"] == pytest.approx(1 / 4)
    np.testing.assert_allclose(losses(staged), losses(alone), rtol=2e-5)
    assert_same_tensors(*(exported(meshloom, out, "--to", "peft") for out in (staged, alone)))


def test_what_will_do_little_or_nothing_is_said_before_the_first_step(command, monkeypatch):
    def stop(trainer, *_):
        raise ValueError(f"stopped with {trainer.settings.batch} rows")

    monkeypatch.setattr(Trainer, "batch", stop)
    result = command(*SMALL, "--mesh", "stage:2")
    assert "--microbatches 8" in result.errors and "stopped with 6 rows" in result.errors
    for option in ("--keep", "--save-every"):
        assert f"error: {option} needs --out" in command(*SMALL, option, 3).errors
    result = command(*SMALL[:-2], "--mesh", "data:1", "--microbatches", 5)
    assert "stopped with 25 rows" in result.errors and "warning" not in result.errors
