"""Positions, with plain iterables and with other libraries' pipelines."""

import json
import math
import sys
from collections import UserDict, deque
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import launch, records

import meshloom as ml
from meshloom._feeds import plain_json

pytestmark = pytest.mark.filterwarnings("error:The dataset:UserWarning")
CHANGED = "first 2 batches are not those before the position"


def feed_of(dataset, **options):
    return ml.Infeed(dataset, mesh=ml.Mesh("data:2"), **options)


def ids_of(batches):
    return [id for batch in batches for id in np.asarray(batch["id"]).tolist()]


def interrupted(dataset, steps, folder, **options):
    """The ids of the steps that ran, and the position as a checkpoint gives it back."""
    loop = ml.Loop(lambda state, batch: (state, batch["id"]), 0.0, mesh=ml.Mesh("data:2"))
    with feed_of(dataset, **options) as feed, ml.CheckpointManager(folder) as manager:
        ids = loop.run(feed, steps=steps).ravel().tolist()
        manager.save(steps, loop, position=feed.position)
    return ids, ml.CheckpointManager(folder).latest().position


def shuffled(seed, noise=0):
    for ids in np.random.default_rng(seed).permutation(32).reshape(8, 4):
        yield {"id": ids, "x": ids + noise, "mask": np.ones(4)}


def test_a_replay_is_checked(tmp_path):
    before, position = interrupted(shuffled(0), 2, tmp_path)
    assert before + ids_of(feed_of(shuffled(0), position=position)) == ids_of(shuffled(0))
    with pytest.raises(ValueError, match=f"{CHANGED}: they differ in 'id', 'x'"):
        next(feed_of(shuffled(1), position=position))
    with pytest.warns(UserWarning, match="differ in 'x'.*augmentation") as caught:
        assert ids_of([next(feed_of(shuffled(0, noise=1), position=position))]) == ids_of(shuffled(0))[8:12]
    assert caught[0].filename == __file__
    assert ids_of(feed_of(shuffled(1), position=position | {"readers": None})) == ids_of(shuffled(1))[8:]


@pytest.mark.parametrize("shards", [None, 1])
def test_a_position_of_counts_alone_resumes_and_the_next_is_checked(shards):
    def dataset(seed):
        return (lambda index, count: shuffled(seed)) if shards else shuffled(seed)

    feed = feed_of(dataset(0), position={"batches": 1, "shards": shards})
    assert ids_of([next(feed)]) == ids_of(shuffled(0))[4:8]
    assert ids_of(feed_of(dataset(0), position=feed.position)) == ids_of(shuffled(0))[8:]
    assert ids_of(feed_of(dataset(0), position=feed.position | {"batches": 7})) == ids_of(shuffled(0))[28:]
    with pytest.raises(ValueError, match=CHANGED):
        next(feed_of(dataset(1), position=feed.position))


class Counting:
    def __init__(self, extra=None, refuses=False):
        self.state, self.refuses, self.decoded = {"next": 0, "extra": extra}, refuses, []

    def __iter__(self):
        while self.state["next"] < 6:
            self.decoded.append(self.state["next"])
            self.state["next"] += 1
            yield {"id": np.full(2, self.decoded[-1])}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        if self.refuses:
            raise KeyError("another version")
        self.state = state


def test_the_state_is_that_of_the_last_batch_used(tmp_path):
    _, position = interrupted(Counting(), 2, tmp_path, prefetch=4)
    feed = feed_of(dataset := Counting(), position=position)
    assert feed.position == position
    assert (ids_of(feed)[::2], dataset.decoded) == ([2, 3, 4, 5], [1, 2, 3, 4, 5])
    assert ids_of(feed_of(Counting(), position=feed.position)) == []


class Seeded(Counting):
    """As with Grain, its state is a count that does not include the seed."""

    def __init__(self, seed, noise=0):
        super().__init__()
        self.batches = [batch | {"rate": 0.5**i} for i, batch in enumerate(shuffled(seed, noise))]

    def __iter__(self):
        return (self.batches[batch["id"][0]] for batch in super().__iter__())


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kind", [Seeded, lambda *args: Seeded(*args).batches])
def test_another_order_does_not_resume_though_a_mask_and_a_rate_agree(kind, steps, tmp_path):
    before, position = interrupted(kind(0), steps, tmp_path)
    with pytest.raises(ValueError, match="not those before the position: they differ in 'id', 'x'"):
        next(feed_of(kind(1), position=position))
    with pytest.warns(UserWarning, match="augmentation"):
        assert (before + ids_of(feed_of(kind(0, 1), position=position)))[:24] == ids_of(shuffled(0))[:24]


def test_a_position_that_does_not_hold_its_last_batch_resumes(tmp_path):
    _, position = interrupted(Counting(), 2, tmp_path)
    del position["readers"][0]["last"]
    assert ids_of(feed_of(Counting(), position=position))[::2] == [2, 3, 4, 5]


@pytest.mark.frameworks
def test_grain_with_another_seed_is_refused(tmp_path):
    grain = pytest.importorskip("grain")
    data = [grain.MapDataset.source(Examples(64)).shuffle(seed).batch(4).to_iter_dataset() for seed in (1, 2)]
    with pytest.raises(ValueError, match="not those before the position"):
        next(feed_of(data[1], position=interrupted(data[0], 2, tmp_path)[1]))


def test_a_state_that_cannot_be_saved_or_loaded_gives_way_to_a_replay(tmp_path):
    with pytest.warns(UserWarning, match="cannot be saved.*holds a range"):
        _, stateless = interrupted(Counting(extra=range(2)), 2, tmp_path / "a")
    assert ids_of(feed_of(Counting(), position=stateless))[::2] == [2, 3, 4, 5]
    _, position = interrupted(Counting(), 2, tmp_path / "b")
    with pytest.warns(UserWarning, match="did not take its saved state.*another version"):
        assert ids_of(feed_of(Counting(refuses=True), position=position))[::2] == [2, 3, 4, 5]


KEYS = st.sampled_from(["$", "value", "a", 1, (2, "b")])
STATES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(max_examples=15)
@given(STATES, STATES)
def test_any_state_goes_through_json(old, new):
    old_data, new_data = (plain_json.encode({"kept": old, "state": state}) for state in (old, new))
    change = json.loads(json.dumps(plain_json.changes(old_data, new_data), allow_nan=False))
    assert "kept" not in change
    assert plain_json.patched(old_data, change) == new_data
    assert repr(plain_json.decode(json.loads(json.dumps(new_data)))["state"]) == repr(new)


def test_arrays_and_collections_go_through_json():
    arrays = np.arange(6, dtype=jnp.bfloat16).reshape(2, 3), np.array(["a", 2], object), np.zeros((0, 2), ">i4")
    state = [*arrays, np.int64(3), {1}, deque([-math.inf], 3), np.random.default_rng(0).bit_generator.state]
    assert repr(plain_json.decode(json.loads(json.dumps(plain_json.encode(state), allow_nan=False)))) == repr(state)


def test_any_mapping_is_a_dict():
    loop = ml.Loop(lambda state, batch: (state, batch["a"]["x"].sum()), 0.0, mesh=ml.Mesh("data:2"))
    batch = UserDict(a=UserDict(x=np.ones(4)))
    assert [loop.step(batch), *loop.run(feed_of([batch]))] == [4, 4]


class Examples:
    def __init__(self, count):
        self.count, self.decoded = count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.decoded += 1
        return {"id": index}

    def __repr__(self):
        return "Examples"


@pytest.mark.frameworks
@pytest.mark.parametrize("kind", ["dataset", "loader", "shards"])
def test_grain_resumes_at_batch_2000_without_decoding_the_earlier_ones(kind, tmp_path):
    grain = pytest.importorskip("grain")
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)

    def pipeline(source):
        def shard(index=0, count=1):
            dataset = grain.MapDataset.source(source).shuffle(0).repeat(2)[index::count]
            return dataset.to_iter_dataset(options).batch(4 // count)

        if kind != "loader":
            return shard if kind == "shards" else shard()
        sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=2, seed=0)
        operations = [grain.transforms.Batch(4)]
        return grain.DataLoader(data_source=source, sampler=sampler, operations=operations, read_options=options)

    shards = {"shards": 2} if kind == "shards" else {}
    before, position = interrupted(pipeline(Examples(4016)), 2000, tmp_path, **shards)
    after = ids_of(feed_of(pipeline(source := Examples(4016)), position=position))
    assert np.bincount(before + after).tolist() == [2] * 4016
    assert source.decoded == 36


@pytest.mark.parametrize(("workers", "steps"), [(0, 1), (0, 2), (0, 8), (2, 1), (2, 3)])
def test_pytorch_stateful_loader_resumes_in_its_second_epoch(workers, steps, tmp_path):
    torch, torchdata = pytest.importorskip("torch"), pytest.importorskip("torchdata.stateful_dataloader")

    def loader(seed):
        torch.manual_seed(seed)
        return torchdata.StatefulDataLoader(Examples(32), batch_size=4, shuffle=True, num_workers=workers)

    whole, first, second = loader(0), loader(0), loader(1)
    epochs = [ids_of(whole) for _ in range(3)]
    assert ids_of(feed_of(first)) == epochs[0]
    before, position = interrupted(first, steps, tmp_path)
    assert before + ids_of(feed_of(second, position=position)) == epochs[1]
    assert second.dataset.decoded == (0 if workers else 36 - 4 * steps)
    assert ids_of(feed_of(second)) == epochs[2]


def test_pytorch_stateful_loader_with_other_workers_is_replayed(tmp_path):
    torchdata = pytest.importorskip("torchdata.stateful_dataloader")
    _, position = interrupted(torchdata.StatefulDataLoader(Examples(16), batch_size=4, num_workers=1), 2, tmp_path)
    with pytest.warns(UserWarning, match="did not take its saved state"):
        rest = ids_of(feed_of(torchdata.StatefulDataLoader(Examples(16), batch_size=4), position=position))
    assert rest == list(range(8, 16))


def test_pytorch_loader_that_shuffles_afresh_is_refused(tmp_path):
    torch = pytest.importorskip("torch")

    def loader(epochs_done):
        generator = torch.Generator().manual_seed(0)
        loader = torch.utils.data.DataLoader(Examples(32), batch_size=4, shuffle=True, generator=generator)
        for _ in range(epochs_done):
            list(loader)
        return loader

    before, position = interrupted(loader(1), 2, tmp_path)
    with pytest.raises(ValueError, match=CHANGED):
        next(feed_of(loader(0), position=position))
    assert sorted(before + ids_of(feed_of(loader(1), position=position))) == list(range(32))


@pytest.mark.slow
def test_pytorch_tensors_strings_and_transformers_encodings():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    x = torch.arange(8.0, requires_grad=True).reshape(2, 4).T / 4
    leaves = {"half": x.bfloat16(), "byte": x.to(torch.float8_e4m3fn), "full": x, "scalar": x.bfloat16()[3, 1]}
    loop = ml.Loop(lambda state, batch: (state, batch), 0.0, mesh=ml.Mesh("data:2"))
    for batch in (encoding := transformers.BatchEncoding(leaves), next(feed_of([encoding]))):
        seen = loop.step(batch)
        assert [str(seen[name].dtype) for name in leaves] == ["bfloat16", "float8_e4m3fn", "float32", "bfloat16"]
        assert all(seen[name].tolist() == leaf.tolist() for name, leaf in leaves.items())
    loader = torch.utils.data.DataLoader([(i, f"file {i}") for i in range(5)], batch_size=4)
    ids, names = loop.evaluate(lambda state, batch, mask: batch, loader)
    assert names.tolist() == [f"file {i}" for i in ids] and len(ids) == 5


@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.parametrize("as_numpy", [False, True])
def test_tf_data_is_replayed_and_checked(as_numpy, tmp_path):
    tf = pytest.importorskip("tensorflow")

    def pipeline(seed, **more):
        def decode(id):
            return {"id": id, "x": tf.cast(id, tf.bfloat16)} | {name: make(id) for name, make in more.items()}

        dataset = tf.data.Dataset.range(32).shuffle(32, seed=seed).map(decode).batch(4)
        return dataset.as_numpy_iterator() if as_numpy else dataset

    before, position = interrupted(pipeline(1), 2, tmp_path)
    assert before + ids_of(feed_of(pipeline(1), position=position)) == ids_of(pipeline(1))
    with pytest.raises(ValueError, match=CHANGED):
        next(feed_of(pipeline(2), position=position))
    loop = ml.Loop(lambda state, batch: (state, None), 0.0, mesh=ml.Mesh("data:2"))
    rows = loop.evaluate(lambda state, batch, mask: batch, feed_of(pipeline(1, name=tf.strings.as_string)))
    assert rows["x"].dtype == jnp.bfloat16
    assert list(map(int, rows["name"])) == rows["x"].tolist() == ids_of(pipeline(1))


@pytest.mark.frameworks
@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.parametrize(
    ("library", "package", "decoded"),
    [("grain", "grain", 12), ("pytorch", "torchdata", 12), ("tf_data", "tensorflow", 0)],
)
def test_two_processes_each_resume_their_own_pipeline(library, package, decoded, tmp_path):
    pytest.importorskip(package)
    done = launch("-n", 2, "--", sys.executable, Path(__file__).with_name("pipeline_worker.py"), library, tmp_path)
    assert records(done.stdout, "seen") == [[[1] * 32, decoded]] * 2, done.stdout + done.stderr
