"""What a launcher keeps, and who may reach it."""

import json
import os
import socket
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pytest

import meshloom as ml
from meshloom._cluster import wire
from meshloom._cluster.identity import Identity, token
from meshloom._cluster.recovery import link, shelf_calls
from meshloom._cluster.recovery.attempt import Attempt
from meshloom._cluster.recovery.shelf import Part, Shelf, new_file

STATE = {"w": np.arange(2**18 + 3, dtype=np.float32), "none": np.zeros((0, 2))}


@pytest.fixture
def hosts(monkeypatch, tmp_path):
    """Two launchers' shelves, and a function that makes this process the only rank of one of them."""
    shelves, attempts, listeners = [Shelf(), Shelf()], [], []
    for shelf in shelves:
        local, distant = link.listen_locally(name := f"@meshloom-{token()}"), wire.listen(wire.LOOPBACK)
        for listener in (local, distant):
            link.serve(listener, Identity("ours"), partial(shelf_calls.answer, shelf, lambda name: name != "old"))
        attempts.append((name, wire.format_address(*distant.getsockname())))
        listeners += [local, distant]

    def be(host, name="now", ancestors=()):
        other = [(1 - host, attempts[1 - host][1])]
        attempt = Attempt("job", name, 0, list(ancestors), True, 2, 0, 1, attempts[host][0], host, other, 1 - host)
        variables = {"ATTEMPT": json.dumps(asdict(attempt)), "SECRET": "ours", "RANK": "0", "REPORTS": str(tmp_path)}
        for variable, value in variables.items():
            monkeypatch.setenv(f"MESHLOOM_{variable}", value)
        return attempt

    monkeypatch.setattr("meshloom._cluster.recovery.journal._writer", lambda: None)
    yield shelves, be
    for listener in listeners:
        listener.close()


def damage(shelf, run):
    (part,) = shelf.listing(str(run))[1]
    with shelf.open(part) as file:
        os.pwrite(file.fileno(), b"xx", 5)


@pytest.mark.parametrize("fault", ["lost", "damaged", "both damaged"])
def test_what_a_host_lacks_comes_from_the_copy(hosts, tmp_path, fault):
    (shelves, be), run = hosts, tmp_path / "run"
    be(0)
    with ml.CheckpointManager(run) as manager:
        manager.snapshot(4, STATE)
    record = shelves[0].listing(str(run))[0]
    if fault == "lost":
        shelves[0].discard(str(run), 0)
        shelves[1].commit(str(run), record)
    for shelf in shelves[: ["lost", "damaged", "both damaged"].index(fault)]:
        damage(shelf, run)
    if fault == "both damaged":
        with pytest.warns(RuntimeWarning, match="on any host"):
            assert ml.CheckpointManager(run).restore() is None
    else:
        np.testing.assert_array_equal(ml.CheckpointManager(run).restore().state["w"], STATE["w"])


def test_a_torn_snapshot_leaves_the_last_whole_one(hosts, tmp_path):
    (shelves, be), run = hosts, tmp_path / "run"
    be(0)
    with ml.CheckpointManager(run) as manager:
        manager.snapshot(4, STATE)
    for name in ("torn", "torn again"):
        with new_file() as file:
            shelves[0].add(Part(str(run), name, 0), file)
    assert len(shelves[0].listing(str(run))[1]) == 2
    assert ml.CheckpointManager(run).restore().step == 4


def test_strangers_and_earlier_starts_are_refused_and_no_program_comes_over_the_network(hosts, monkeypatch):
    shelves, be = hosts
    attempt, part = be(0), Part("run", "snapshot", 0)
    address = attempt.other_shelves[0][1]
    with new_file() as file:
        file.write(b"weights")
        with pytest.raises(link.Refused, match="gone on without"):
            shelf_calls.DistantShelf(address, replace(attempt, name="old")).add(part, file)
        with pytest.raises(link.Refused, match="no such call"):
            shelf_calls.DistantShelf(address, attempt)._call("note", name="program")
        with socket.create_connection(wire.parse_address(address)) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
        monkeypatch.setenv("MESHLOOM_SECRET", "another job's")
        for theirs in (shelf_calls.DistantShelf(each, attempt) for each in (address, attempt.shelf)):
            for call in (partial(theirs.add, part, file), partial(theirs.listing, "run")):
                with pytest.raises(link.Refused, match="not a launcher of this job"):
                    call()
    assert [shelf.listing("run") for shelf in shelves] == [(None, [])] * 2


def test_a_host_that_was_cut_off_cannot_write_over_newer_work(hosts, tmp_path, monkeypatch):
    (_, be), run = hosts, tmp_path / "run"
    be(0, "first")
    stale = ml.CheckpointManager(run, keep=1)
    stale.save(1, {"w": 1})
    stale.wait()
    # Another process would have its own.
    monkeypatch.setattr("meshloom._checkpoint.run.writer._open", {})
    be(1, "second", ancestors=["first"])
    with ml.CheckpointManager(run, keep=1) as manager:
        manager.restore()
        manager.save(2, {"w": 2})
        manager.wait()
        for keep in (stale.save, stale.snapshot):
            with pytest.raises(ml.CheckpointError, match="has taken over"):
                keep(2, {"w": -1})
    assert (tmp_path / "superseded").exists()
    assert ml.restore(run)["w"] == 2
