import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoint_helpers import assert_same
from processes import launch

import meshloom as ml

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("job"), Path(__file__).with_name("two_processes.py")
    done = launch("-n", 2, "--", sys.executable, script, folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_process_writes_and_reads_only_its_own_tiles(job):
    folder, (first, second) = job
    assert first["write_chunk"] == first["read_chunk"] == ["count[]", "rows[0]", "rows[1]"]
    assert second["write_chunk"] == ["rows[2]", "rows[3]"]
    assert second["read_chunk"] == ["count[]", "rows[2]", "rows[3]"]
    assert ml.restore(folder / "run" / "step-00000001")["rows"].tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_damage_that_one_process_finds_stops_both_and_both_fall_back(job):
    reports = job[1]
    assert all("'rows'" in report["damage"] and report["fell back to"] == 1 for report in reports)
    assert "on process 1" in reports[0]["damage"]
    assert [report["after damage"] for report in reports] == [0 + 1 + 2 + 3, 4 + 5 + 6]
    assert [report["after falling back"] for report in reports] == [1 + 2 + 3 + 4, 5 + 6 + 7]


def test_a_save_that_the_processes_disagree_on_fails_on_both(job):
    folder, reports = job
    for report in reports:
        assert "disagree on the leaf 'w'" in report["other trees"]
        assert "cannot save 'w'" in report["one bad leaf"]
        assert "same folder" in report["other folders"]
    assert [file.parent.parent.name for file in folder.rglob("manifest.json")] == ["run", "run"]


def test_a_leaf_is_reused_only_if_every_process_finds_it_unchanged_and_whole(job):
    folder, (first, second) = job
    halves = ["frozen[0]", "frozen[1]"], ["frozen[2]", "frozen[3]"]
    assert first["rewritten"] == [*[[*halves[0], "own[0]"]] * 2, [], ["own[0]"], halves[0], []]
    assert second["rewritten"] == [halves[1], halves[1], [], [], halves[1], []]
    last = folder.with_name("frozen") / "step-00000006"
    assert [file.stat().st_nlink for file in last.glob("*/0/c.*")] == [3] * 4
    assert_same(ml.restore(last), {"frozen": np.arange(40_001, dtype="f4"), "own": np.ones(20_000, "f4"), "step": 6})


def test_a_signal_to_one_process_has_both_save_at_one_step(job):
    folder, reports = job
    assert [report["stopped"] for report in reports] == [[signal.SIGTERM, 3]] * 2
    saved = ml.CheckpointManager(folder.with_name("preempted")).restore()
    assert (saved.step, saved.state["rows"].tolist()) == (3, [3, 4, 5, 6, 7, 8, 9])
