"""Runs that earlier releases began go on as they would have, and export."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from train.conftest import cache_home, command, folder, hub, meshloom  # noqa: F401
from train.helpers import assert_refused, losses, metrics

# ruff: noqa: F811


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / "data" / f"{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture
def resume(command, hub, tmp_path):
    pytest.importorskip("transformers")
    unpack("tuned", tmp_path)
    hub.folder, hub.main = tmp_path, "model"
    return lambda out, data, *more: command(tmp_path / data, "--from", "meshloom/tiny", "--out", tmp_path / out, *more)


@pytest.mark.parametrize(
    ("out", "data"), [("whole", "chat.jsonl"), pytest.param("text", "notes.txt", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_tuning_run_has_the_losses_that_it_had_then_and_its_export_stops(resume, meshloom, tmp_path, out, data):
    recorded = losses(tmp_path / out)
    assert meshloom("checkpoint", "convert", tmp_path / out, tmp_path / "export").status == 0
    assert json.loads((tmp_path / "export" / "generation_config.json").read_text())["eos_token_id"] == 2
    (tmp_path / f"other-{data}").write_text((tmp_path / data).read_text().replace("1", "2"))
    assert_refused(resume(out, f"other-{data}"), "the text was")
    assert "from step 3" in resume(out, data, "--mesh", "data:2").errors
    np.testing.assert_allclose(losses(tmp_path / out), recorded, rtol=1e-5)
    assert "from step 6" in resume(out, data, "--mesh", "data:2", "--steps", 7).errors
    assert meshloom("checkpoint", "convert", tmp_path / out, tmp_path / "adapter", "--to", "peft").status == 0


@pytest.mark.slow
def test_a_run_that_cut_answers_from_their_prompts_goes_on_with_them_whole(resume, tmp_path):
    before = metrics(tmp_path / "cut")
    result = resume("cut", "chat.jsonl")
    assert "from step 3" in result.errors and "starts again" in result.errors and "lose" not in result.errors
    assert metrics(tmp_path / "cut")[:3] == before[:3] and len(metrics(tmp_path / "cut")) == 6


def test_a_run_that_began_on_raw_json_goes_on_so(meshloom, command, tmp_path):
    unpack("raw-jsonl-run", tmp_path)
    out, recorded = tmp_path / "run", losses(tmp_path / "run")
    sizes = ("--width", 8, "--layers", 1, "--heads", 2, "--context", 16, "--batch", 4)
    arguments = (tmp_path / "chat.jsonl", *sizes, "--steps", 6, "--save-every", 3, "--mesh", "data:1", "--out", out)
    result = command(*arguments)
    assert "from step 3" in result.errors and "began on the raw text of" in result.errors
    np.testing.assert_allclose(losses(out), recorded, rtol=1e-6)
    assert "Held-out loss: 5.458" in result.output
    assert "already at step 6" in command(*arguments).errors
    assert_refused(meshloom("checkpoint", "convert", out, tmp_path / "adapter", "--to", "peft"), "without --lora")
