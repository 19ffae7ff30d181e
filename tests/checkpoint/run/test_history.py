"""Which step of a run is the newest, which are kept, and who may add to them."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from checkpoint_helpers import chunks, edit_manifest, flip, idle_loop
from hypothesis import given
from hypothesis import strategies as st
from processes import python, run_all

import meshloom as ml
from meshloom._checkpoint.format import finite
from meshloom._checkpoint.io.store import Folder
from meshloom._checkpoint.run import runs


@pytest.fixture(params=["disk", "gs"])
def run(request, tmp_path):
    return str(tmp_path / "run") if request.param == "disk" else request.getfixturevalue("gs_url")


def state(value):
    return {"w": np.full(4, value, np.float32)}


def save(run, *steps, back_to=None, **options):
    with ml.CheckpointManager(run, **options) as manager:
        manager.restore(state(0), step=back_to)
        for step in steps:
            manager.save(step, state(step))


def kept(run):
    return runs.steps(Folder(run))


def test_a_run_goes_back_and_resumes_from_where_it_went(run):
    save(run, 100, 200, 300)
    save(run, 110, back_to=100)
    assert kept(run) == [100, 110, 300] and ml.restore(run)["w"][0] == 110
    save(run, 120)
    assert kept(run) == [100, 110, 120] and ml.CheckpointManager(run).latest().step == 120


def test_steps_that_were_left_behind_are_the_last_resort(tmp_path):
    save(tmp_path, 100, 200, 300)
    save(tmp_path, 400, back_to=100, keep=None)
    flip(chunks(tmp_path / "step-00000400", "w")[0])
    with pytest.warns(RuntimeWarning, match="skipping"):
        assert ml.restore(tmp_path)["w"][0] == 100


@given(st.lists(st.integers(0, 6), min_size=1, max_size=8), st.sampled_from([1, 2, None]))
def test_the_newest_is_the_last_saved_whatever_the_numbers(tmp_path_factory, steps, keep):
    run = tmp_path_factory.mktemp("run")
    for count, step in enumerate(steps, 1):
        save(run, step, keep=keep)
        assert ml.CheckpointManager(run).latest().step == ml.restore(run)["w"][0] == step
        assert len(kept(run)) == min(len(set(steps[:count])), keep or 99)


def test_a_step_that_is_not_kept_or_not_whole_is_an_error(tmp_path):
    save(tmp_path, 1, 2, 3)
    flip(chunks(tmp_path / "step-00000002", "w")[0])
    (tmp_path / "step-00000003" / "manifest.json").unlink()
    for step, message in ((7, "keeps are: 3, 2, 1"), (2, "cannot read"), (3, "cannot go back"), (-1, "step must be")):
        with pytest.raises(ml.CheckpointError, match=message):
            ml.CheckpointManager(tmp_path).restore(state(0), step=step)


@pytest.mark.parametrize("step", [50, 100, 150])
def test_a_run_that_was_not_resumed_is_left_alone(run, step):
    save(run, 100)
    files = Folder(run).files("")
    ml.restore(run)
    manager = ml.CheckpointManager(run, keep=1)
    manager.latest()
    with pytest.raises(ml.CheckpointError, match=r"step 100 of a run that this job has not resumed.*restore first"):
        manager.save(step, state(-1))
    assert Folder(run).files("") == files and ml.restore(run)["w"][0] == 100


def test_a_run_that_went_on_since_it_was_restored_is_left_alone(tmp_path):
    save(tmp_path, 1)
    late = ml.CheckpointManager(tmp_path)
    late.restore(state(0))
    save(tmp_path, 2, 3)
    with pytest.raises(ml.CheckpointError, match="has gone on since"):
        late.save(2, state(-1))


def test_a_loop_goes_on_through_any_manager_once_it_was_restored_or_saved(tmp_path):
    save(tmp_path, 1)
    loop = idle_loop(state(0))
    loop.restore(tmp_path)
    for step in (2, 3):
        with ml.CheckpointManager(tmp_path) as manager:
            manager.save(step, loop)
    with pytest.raises(ml.CheckpointError, match="not resumed"):
        ml.CheckpointManager(tmp_path).save(4, idle_loop(state(0)))
    assert kept(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_last_step_before_a_nan_is_never_pruned(run, bad):
    """Even beside leaves that are never finite, and by a later job."""
    for steps in ((1, 2, 3, 4), (5, 6, 7)):
        with ml.CheckpointManager(run, keep=2) as manager:
            manager.restore()
            for step in steps:
                weights = jnp.full(4, step if step < 3 else bad, jnp.bfloat16)
                manager.save(step, {"w": weights, "best": np.inf, "unset": np.nan})
    assert kept(run) == [2, 6, 7]


def test_steps_that_do_not_say_whether_they_are_finite_outlast_a_nan(tmp_path):
    save(tmp_path, 1, 2)
    for step in tmp_path.glob("step-*"):
        edit_manifest(step, lambda content: content["arrays"][0].pop("worst"))
    with ml.CheckpointManager(tmp_path, keep=1) as manager:
        manager.restore()
        manager.save(3, state(np.nan))
    assert kept(tmp_path) == [1, 2, 3]


FLOATS = [np.float16, np.float32, np.float64, np.complex64, ml_dtypes.bfloat16]
FLOATS += [getattr(ml_dtypes, name) for name in dir(ml_dtypes) if name.startswith(("float8_", "float4_"))]


@pytest.mark.parametrize("dtype", FLOATS)
@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, -2.0, np.inf, -np.inf, np.nan, -np.nan]), max_size=4))
def test_the_worst_value_is_found_in_any_type(dtype, values):
    array = np.array(values).astype(dtype)
    wide = array.real.astype(np.float64)
    assert finite.worst_in(array) == (
        "nan" if np.isnan(wide).any() else "infinite" if np.isinf(wide).any() else "finite"
    )


def test_the_best_and_every_nth_are_kept_too(run):
    losses = {1: 5.0, 2: 1.0, 3: np.nan, 5: 2.0, 6: jnp.float32(3), 9: 4.0}
    for steps in (range(1, 6), range(6, 11)):
        with ml.CheckpointManager(run, keep=1, keep_every=4, keep_best=2) as manager:
            manager.restore()
            for step in steps:
                manager.save(step, state(step), loss=losses.get(step))
    assert kept(run) == [2, 4, 5, 8, 10] and manager.restore(step=2).loss == 1
    with pytest.raises(ml.CheckpointError, match="one number"):
        manager.save(11, state(0), loss=np.ones(2))


@pytest.mark.parametrize("name", ["best", "step-7", "step-00000008"])
@pytest.mark.filterwarnings("ignore:skipping the checkpoint")
def test_a_run_whose_only_step_was_renamed_does_not_start_again(tmp_path, name):
    save(tmp_path, 7)
    (tmp_path / "step-00000007").rename(tmp_path / name)
    with pytest.raises(ml.CheckpointError, match=f"'{name}' there was saved as step 7. Rename it to step-00000007"):
        ml.CheckpointManager(tmp_path).restore(state(0))


def test_a_partial_restore_returns_and_shows_what_it_left_out(tmp_path):
    with ml.CheckpointManager(tmp_path) as manager:
        manager.save(1, {"head": 1.0, "w": 2.0})
    like = {"output": np.float32(0), "w": np.float32(0)}
    for restore in (
        lambda: manager.restore(like, partial=True),
        lambda: manager.restore(idle_loop(like), partial=True),
        lambda: idle_loop(like).restore(tmp_path, partial=True),
        lambda: ml.restore(tmp_path, like, partial=True, report=True)[1],
    ):
        with pytest.warns(UserWarning, match=r"(?s)left as they were: 'output'.*not used: 'head'"):
            report = restore()
        assert (report.missing, report.unused) == (("output",), ("head",))


FAILING_SAVE = """
import atexit, resource, signal, sys, numpy as np, meshloom as ml
atexit.register(print, "other handlers run")
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
manager = ml.CheckpointManager(sys.argv[1])
manager.save(1, {"w": np.ones(4096)})
"""


@pytest.mark.processes
def test_a_failed_save_that_nobody_hears_of_fails_the_process(tmp_path):
    endings = ["", "del manager", "try: manager.wait()\nexcept ml.CheckpointError: pass"]
    results = run_all([[*python(FAILING_SAVE + ending), tmp_path / str(i)] for i, ending in enumerate(endings)])
    assert [(r.returncode, "saving step 1 failed" in r.stderr) for r in results] == [(1, True), (1, True), (0, False)]
    assert all(result.stdout == "other handlers run\n" for result in results)
