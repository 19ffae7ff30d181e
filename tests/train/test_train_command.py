"""`meshloom train`, run in this process on its eight devices."""

import json
import os
import shutil
import signal
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import jax
import numpy as np
import pytest
from pictures import points_of
from train.helpers import TEXT, assert_refused, checkpoints, losses, metrics

import meshloom as ml
from meshloom._train.base import Base
from meshloom._train.data.tokenizer import ByteTokenizer
from meshloom._train.settings import Settings
from meshloom._train.trainer import Trainer

TINY_MODELS = Path(__file__).parents[1] / "data" / "tiny_models"
SMALL = ("--width", 32, "--layers", 1, "--heads", 2, "--context", 16, "--batch", 6)


@pytest.fixture
def train(command):
    def run(out, *more, text="notes.txt", mesh="data:2", steps=30):
        return command(text, *SMALL, "--mesh", mesh, "--steps", steps, "--out", out, *more)

    return run


@pytest.fixture
def unbroken(train, folder):
    """The folder of a whole run, made once."""
    out = folder / "unbroken"
    if not out.exists():
        result = train(out, "--json")
        assert result.status == 0, result.errors
        (folder / "summary.json").write_text(result.output)
    return out


@pytest.fixture
def copied(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "run"))


@pytest.mark.lowest
def test_thirty_steps_learn_and_leave_their_records(unbroken, folder):
    summary = json.loads((folder / "summary.json").read_text())
    assert [row["step"] for row in metrics(unbroken)] == list(range(1, 31))
    assert losses(unbroken)[0] == pytest.approx(np.log(256), abs=0.1)
    assert summary["loss"] == losses(unbroken)[-1] < 4
    assert summary["held_out_loss"] == pytest.approx(summary["loss"], abs=0.3)
    assert 12 * summary["weights"] <= summary["state_bytes"] < 12.1 * summary["weights"]
    assert summary["device_bytes"] < 0.56 * summary["state_bytes"]
    assert sum(letter in TEXT for letter in summary["sample"]) > 7  # Of 20; chance gives 1.

    rates = [row["learning_rate"] for row in metrics(unbroken)]
    np.testing.assert_allclose([*rates[:3], rates[-1]], [1e-3, 2e-3, 3e-3, 3e-4])
    heights = points_of(ElementTree.parse(unbroken / "loss.svg").find(".//{*}g[@id='training']"))[:, 1]
    assert np.corrcoef(heights, losses(unbroken))[0, 1] < -0.999


@pytest.mark.exhaustive
@pytest.mark.slow
def test_three_axes_give_the_losses_of_one_device_and_pass_the_check(train, tmp_path):
    alone, split = tmp_path / "alone", tmp_path / "split"
    assert train(alone, mesh="data:1", steps=5).status == 0
    result = train(split, "--check", mesh="data:2,seq:2,model:2", steps=5)
    assert result.status == 0 and "The mesh and one device agree" in result.errors
    np.testing.assert_allclose(losses(split), losses(alone), rtol=1e-5)


@pytest.mark.slow
def test_a_check_that_fails_stops_the_run(command, monkeypatch):
    batch = Trainer.batch
    monkeypatch.setattr(Trainer, "batch", lambda self, step, rate: batch(self, step, np.nan))
    assert_refused(command("notes.txt", *SMALL, "--mesh", "data:2", "--check"), "no step was taken", "batch/rate")


def test_the_exported_model_has_the_held_out_loss_on_the_end_of_the_text(meshloom, unbroken, folder, tmp_path):
    export = tmp_path / "export"
    assert meshloom("checkpoint", "convert", checkpoints(unbroken)[-1], export).status == 0
    model, params = ml.models.load(export)
    assert isinstance(Base(Settings(model=str(export))).tokenizer, ByteTokenizer)
    end = list(TEXT.encode()[-(len(TEXT) // 20) :])
    count = len(end) // 17
    rows = np.array([end[row * (len(end) // count) :][:17] for row in range(count)])
    expected = json.loads((folder / "summary.json").read_text())["held_out_loss"]
    np.testing.assert_allclose(jax.jit(model.loss)(params, rows), expected, rtol=1e-5)


def test_ctrl_c_saves_and_the_same_command_resumes_to_the_same_bits(train, unbroken, tmp_path):
    batch = Trainer.batch

    def signalling(job, step, rate):
        if step == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return batch(job, step, rate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "batch", signalling)
        stopped = train(tmp_path, "--json")
    step = json.loads(stopped.output)["step"]
    assert stopped.status == 130
    assert 4 <= step == len(metrics(tmp_path)) == ml.CheckpointManager(tmp_path / "checkpoints").latest().step < 30

    resumed = train(tmp_path)
    assert f"from step {step}" in resumed.errors
    assert all(words in resumed.output for words in ("Held-out loss", "% saved", "Sample"))
    assert metrics(tmp_path) == metrics(unbroken)
    np.testing.assert_equal(*(ml.restore(checkpoints(out)[-1]) for out in (tmp_path, unbroken)))


def test_a_run_that_has_lost_its_folder_logs_no_more(train, tmp_path, monkeypatch):
    batch = Trainer.batch

    def taken_over(trainer, step, rate):
        (tmp_path / "checkpoints" / ".writer").write_text('{"id": "another"}')
        return batch(trainer, step, rate)

    monkeypatch.setattr("meshloom._checkpoint.io.claim._BEAT_SECONDS", 1000)
    monkeypatch.setattr(Trainer, "batch", taken_over)
    assert_refused(train(tmp_path), "another job has taken over")
    assert metrics(tmp_path) == []


@pytest.mark.slow
def test_a_killed_run_resumes_on_another_mesh_with_each_step_once(train, unbroken, copied):
    for checkpoint in checkpoints(copied)[1:]:
        shutil.rmtree(checkpoint)
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 31, "lo')
    result = train(copied, "--microbatches", 2, mesh=" data = 3; model = 2")
    assert "from step 10" in result.errors
    assert [row["step"] for row in metrics(copied)] == list(range(1, 31))
    np.testing.assert_allclose(losses(copied), losses(unbroken), rtol=1e-4)


@pytest.mark.slow
def test_a_planned_run_has_the_same_losses_and_keeps_its_plan_on_the_same_devices(train, unbroken, tmp_path):
    first = train(tmp_path, "--json", mesh="auto")
    assert first.status == 0 and "Planned: update" in first.errors
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-4)
    whole = metrics(tmp_path)
    shutil.rmtree(checkpoints(tmp_path)[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ml, "plan", None)
        again = train(tmp_path, "--json", mesh="auto")
    assert "Keeping the plan" in again.errors and "from step 20" in again.errors
    assert json.loads(again.output)["mesh"] == json.loads(first.output)["mesh"] and metrics(tmp_path) == whole
    other = train(tmp_path, "--update", "replicated", "--microbatches", 2, mesh="auto")
    assert "Planning the run again" in other.errors and "Planned: update replicated, 2 microbatches" in other.errors


def test_a_damaged_checkpoint_costs_only_its_steps(train, unbroken, copied):
    largest = max((file for file in checkpoints(copied)[-1].rglob("c*") if file.is_file()), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-1])
    result = train(copied)
    assert f"warning: skipping the checkpoint {checkpoints(copied)[-1]}" in result.errors
    assert "from step 20" in result.errors
    assert metrics(copied) == metrics(unbroken)


@pytest.mark.lowest
def test_more_steps_go_on_and_can_be_profiled_and_logged(train, unbroken, copied):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    assert train(copied, "--profile", "32-33", "--tensorboard", steps=35).status == 0
    assert metrics(copied)[:30] == metrics(unbroken)
    assert [row["step"] for row in metrics(copied)[30:]] == [31, 32, 33, 34, 35]
    assert len(list((copied / "profile").rglob("*.xplane.pb"))) == 1

    (file,) = (copied / "tensorboard").iterdir()
    data, logged = file.read_bytes(), []
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12:end]), data[end + 4 :]
        logged += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"]
    assert logged == [(row["step"], row["loss"]) for row in metrics(copied)[30:]]


def test_a_finished_run_is_left_as_it_is_however_its_text_is_saved(train, unbroken, copied, folder, tmp_path):
    (tmp_path / "é 1.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    result = train(copied, "--json", text=tmp_path, steps=20)
    assert "already at step 30" in result.errors
    assert metrics(copied) == metrics(unbroken)
    assert json.loads(result.output)["sample"] == json.loads((folder / "summary.json").read_text())["sample"]


def test_another_model_or_text_is_refused_and_nothing_is_lost(train, unbroken, copied, tmp_path):
    (tmp_path / "edited.txt").write_text(TEXT.replace("cat", "cow", 1))
    assert_refused(train(copied, text=tmp_path / "edited.txt"), "the text was", "another --out")
    assert_refused(train(copied, "--width", 64), "--width was 32 and is now 64")
    assert_refused(train(copied, "--optimizer", "sgd"), "--optimizer was adamw and is now sgd")
    assert_refused(train(copied, "--seed", 1), "--seed was 0")
    assert metrics(copied) == metrics(unbroken)
    assert len(checkpoints(copied)) == 3


def test_the_metrics_of_another_program_are_kept(train, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    assert_refused(train(tmp_path), "line 1", "not written by")
    assert metrics(tmp_path) == [{"step": 1, "loss": 2}]


def test_a_diverged_state_is_not_saved(train, tmp_path):
    assert_refused(train(tmp_path, "--learning-rate", 1e30), "diverged at step", "--learning-rate")
    assert ml.CheckpointManager(tmp_path / "checkpoints").latest() is None


@pytest.mark.exhaustive
@pytest.mark.slow
def test_fine_tuning_starts_from_the_weights_and_uses_the_tokenizer(command, tmp_path):
    pytest.importorskip("transformers")
    source = Path(shutil.copytree(TINY_MODELS / "gpt2", tmp_path / "model"))
    arguments = (
        tmp_path / "words.txt",
        "--from",
        source,
        "--mesh",
        "data:2,model:2",
        "--context",
        7,
        "--json",
    )
    (tmp_path / "words.txt").write_text("cat " * 100)
    assert_refused(command(*arguments), "tokenizer.json")
    # The default context gives way to the model's, so the next mistake is the one named.
    assert_refused(command(*arguments[:3]), "tokenizer.json")
    assert_refused(command(*arguments, "--context", 9), "at most 8 tokens")

    words = ["?", "cat", *(f"word{index}" for index in range(21))]
    vocabulary = {"type": "WordLevel", "unk_token": "?", "vocab": {w: i for i, w in enumerate(words)}}
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    tokenizer = {"version": "1.0", "added_tokens": [], "truncation": truncation, "model": vocabulary}
    (source / "tokenizer.json").write_text(json.dumps(tokenizer | {"pre_tokenizer": {"type": "Whitespace"}}))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend", "eos_token": "cat"}')
    options = ("--dropout", 0, "--steps", 5, "--optimizer", "lamb", "--learning-rate", 0.05, "--precision", "bf16")
    result = command(*arguments, *options, "--microbatches", 2, "--out", tmp_path / "run")
    assert "100 tokens" in result.errors
    model, params = ml.models.load(source)
    first, *_, last = losses(tmp_path / "run")
    np.testing.assert_allclose(first, jax.jit(model.loss)(params, np.ones((1, 8), np.int32)), rtol=0.02)
    assert last < 0.8 * first
    assert set(json.loads(result.output)["sample"].split()) <= set(words)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "absent.txt does not exist"),
        (["empty.txt"], "empty.txt is empty"),
        (["short.txt"], "short.txt is too short"),
        (["--mesh", "data:9"], "9"),
        (["--mesh", "data:4096"], "the limit is 64"),
        (["--mesh", "rows:2"], "not 'rows'"),
        (["--width", 30], "30 does not divide into 4 heads"),
        (["--width", 16384, "--layers", 256], "this machine has"),
        (["--microbatches", 5, "--batch", 24], "multiple of --microbatches 5"),
        (["--mesh", "stage:3"], "only 2 layers"),
        (["--mesh", "stage:2", "--optimizer", "lamb"], "one of adamw, adam, lion, sgd"),
        (["--optimizer", "adamax"], "one of adamw"),
        (["--precision", "int4"], "one of float32"),
        (["--learning-rate", "nan"], "positive number"),
        (["--encoding", "rot13"], "rot13 is unknown"),
        (["--profile", "3"], "--profile needs --out"),
        (["--profile", "5-3", "--out", "unused"], "such as 10-12"),
        (["--profile", "5", "--steps", 4, "--out", "unused"], "--steps is 4"),
        (["--out", "notes.txt"], "is a file"),
        (["--out", "s3://bucket/run"], "not a URL"),
        ([".", "--out", "."], "a folder of its own"),
        (["--mesh", "expert:2"], "a new model has none"),
        (["--update", "lazy"], "one of sharded, replicated, layerwise"),
        (["--steps", 4, "--epochs", 2], "give one"),
        (["--beta", 0.1], "--beta is not a setting of this objective"),
        (["--objective", "ppo"], "one of sft, dpo, grpo"),
        (["--objective", "grpo"], "needs a --reward"),
        (["--objective", "grpo", "--reward", "absent.py:f"], "a Python file and a name"),
        (["notes.txt", "--objective", "dpo"], "it is plain text"),
        (["--lora-alpha", 4], "--lora-alpha needs --lora"),
        (["--optimizer", "sgd", "--weight-decay", 0.1], "no weight decay"),
        (["--warmup", 1.5], "a number of steps, or a share"),
        (["--add-tokens", "<a>"], "need a tokenizer"),
        (["--config", "notes.txt"], "in notes.txt: "),
        (["--lora", 4], "name one with --from"),
        (["--from", TINY_MODELS / "bert"], "is a BERT"),
        (["--from", TINY_MODELS / "gpt2", "--layers", 2], "--layers sizes a new model"),
    ],
)
def test_a_mistake_gets_one_line(command, folder, arguments, message):
    (folder / "empty.txt").touch()
    (folder / "short.txt").write_text("Too few words.")
    result = command(*arguments)
    assert_refused(result, message)
    assert len(result.errors.splitlines()) == 1


@pytest.mark.exhaustive
@pytest.mark.download
def test_distilgpt2_is_fine_tuned_by_name(command, tmp_path):
    pytest.importorskip("transformers")
    options = ("--mesh", "model:2", "--steps", 2, "--context", 8, "--batch", 2, "--optimizer", "sgd")
    result = command("notes.txt", "--from", "distilbert/distilgpt2", *options, "--json")
    summary = json.loads(result.output)
    assert summary["weights"] == 81_912_576
    assert summary["held_out_loss"] < np.log(50257) - 2
    assert summary["device_bytes"] < 0.51 * summary["state_bytes"]
