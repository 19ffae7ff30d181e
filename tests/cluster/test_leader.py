"""The leading launcher's orders, its account of the time, and the naming of a slow rank. No process is started."""

import pytest

from meshloom._cluster.launch import account
from meshloom._cluster.launch.leader import View, decide
from meshloom._cluster.launch.messages import outcome
from meshloom._cluster.launch.settings import Launch
from meshloom._cluster.recovery import journal, laggards
from meshloom._train import devices

KILLED = outcome("died", "rank 3 was killed by SIGKILL", 137, is_own=True, has_stepped=True)
GAVE_UP = outcome("died", "rank 3 died", 1, has_stepped=True)


def settings(least=None, restarts=3):
    place = {"processes": 2, "hosts": 3, "host_index": 0, "coordinator": "127.0.0.1:7070", "grace": 1, "pin": False}
    times = {"stall_timeout": 300, "startup_timeout": 300}
    return Launch(command=["true"], max_restarts=restarts, min_processes=least, **place, **times)


def member(index, start=None, ended=None, name=None):
    seat = {"index": index, "launcher": name or f"launcher {index}", "address": f"node{index}:1", "places": [0, 1]}
    return {"seat": seat, "benched": [], "port": 9, "start": start, "outcome": ended, "account": account.new_account()}


def order(job, members, lost=(), silent=(), idle=1.5):
    return decide(job, View(members, dict.fromkeys([*lost, *silent]), frozenset(silent)), {}, idle)


def first(job):
    return order(job, [member(i) for i in range(3)])["start"]


def hosts_of(start):
    return [seat["index"] for seat in start["seats"]]


def test_a_job_begins_with_all_hosts_or_after_a_while_with_enough():
    two = [member(0), member(1)]
    assert "waiting for host 2" in order(settings(), two, idle=100)["wait"]
    assert "host 2 did not come within 300 s" in order(settings(), two, idle=301)["end"][1]
    assert "wait" in order(settings(4), two)
    assert hosts_of(order(settings(4), two, idle=31)["start"]) == [0, 1]


def test_the_killed_rank_is_the_cause_and_restarts_run_out():
    job = settings(restarts=1)
    start = first(job)
    running = [member(0, start), member(1, start, KILLED), member(2, start)]
    assert order(job, running)["stop"] == {start["name"]: KILLED["message"]}
    again = order(job, [member(i, start, KILLED if i == 1 else GAVE_UP) for i in range(3)])["start"]
    assert (again["news"], again["ancestors"]) == ([KILLED["message"], "restarting (1 of 1)"], [start["name"]])
    assert order(job, [member(i, again, KILLED if i == 1 else GAVE_UP) for i in range(3)])["end"][0] == 137


def test_it_goes_on_without_the_first_host_and_takes_it_back_for_free():
    job = settings(4)
    start = first(job)
    survivors = [member(i, start, GAVE_UP) for i in (1, 2)]
    assert (
        "host 0 (rank 0 to 1) was lost\nwaiting for host 0"
        in order(settings(), [member(i, start | {"least": 6}, GAVE_UP) for i in (1, 2)], lost=[0])["wait"]
    )
    smaller = order(job, survivors, lost=[0])["start"]
    assert (hosts_of(smaller), smaller["coordinator"], smaller["restarts"]) == ([1, 2], "node1:9", 1)
    back = member(0, name="new")
    assert not order(job, [member(i, smaller) for i in (1, 2)], lost=[0])["pause"]
    assert order(job, [back, *(member(i, smaller) for i in (1, 2))])["pause"]
    larger = order(job, [back, *(member(i, smaller, outcome("paused", "", 75)) for i in (1, 2))])["start"]
    assert (hosts_of(larger), larger["restarts"]) == ([0, 1, 2], 1)


def test_the_smaller_side_of_a_cut_lets_the_larger_go_first_and_then_waits_for_it():
    job = settings(2)
    start = first(job)
    assert "start" in order(job, [member(i, start, GAVE_UP) for i in (1, 2)], silent=[0])
    assert "cut off" in order(job, [member(0, start, GAVE_UP)], silent=[1, 2])["wait"]
    alone = order(job, [member(0, start, GAVE_UP)], silent=[1, 2], idle=21)["start"]
    shut_out = member(0, alone, outcome("superseded", "other hosts have its folder", 1))
    assert "waiting to rejoin" in order(job, [shut_out], silent=[1, 2])["wait"]


def test_a_state_that_no_longer_fits_is_said_and_waited_out():
    job = settings(2)
    start = order(job, [member(i, first(job), GAVE_UP) for i in (0, 1)][:1], lost=[1, 2])["start"]
    no_room = outcome("failed", "rank 0 failed with MemoryError", 1, is_own=True)
    again = order(job, [member(0, start, no_room)], lost=[1, 2])["start"]
    waiting = order(job, [member(0, again, no_room)], lost=[1, 2])["wait"]
    assert "does not run on 2 process(es): rank 0 failed with MemoryError\nwaiting for host 1, 2" in waiting
    larger = order(job, [member(0, again, no_room), member(2, name="new")], lost=[1])["start"]
    assert (hosts_of(larger), larger["least"], larger["restarts"]) == ([0, 2], 3, 1)


def test_the_summary_counts_what_was_done_twice(monkeypatch):
    monkeypatch.setattr(account.time, "time", lambda: 100.0)
    spent = account.after(account.new_account(), journal.Journal(50, 110, 160, [("snapshot", 4000, 40, 40.0)]))
    spent = account.with_loss(spent, "rank 1 was killed", is_fault=True)
    spent = account.after(spent, journal.Journal(30, 163, 193, [("restored", 4000, 0, 0.0)]))
    monkeypatch.setattr(account.time, "time", lambda: 200.0)
    assert account.summary(spent) == [
        "summary: 70% of 100 s went to training, with 1 fault",
        "  rank 1 was killed: lost 10 steps and 13.0 s",
    ]


@pytest.mark.parametrize(("slow", "named"), [([2] * 10 + [0], True), ([0, 1, 2] * 4, False), ([2] * 4, False)])
def test_only_a_rank_that_is_steadily_slower_is_named(monkeypatch, slow, named):
    noted, lateness = {}, laggards.Lateness()
    monkeypatch.setattr(journal, "note", lambda _, verdict: noted.update([verdict]))
    monkeypatch.setattr(laggards, "_devices", laggards._Votes("device", "{:.1f} times"))
    for step, late in enumerate(slow, 1):
        lateness.add([step + 0.3 * (rank == late) for rank in range(3)], step)
        laggards.compare_devices([1 + (rank == late) for rank in range(3)])
    assert len([text for text in noted.values() if text and text.startswith("rank 2 is steadily")]) == 2 * named


@pytest.mark.parametrize(
    ("axes", "left", "chosen"),
    [
        ({"data": 4}, 3, {"data": 3}),
        ({"data": 128, "model": 8}, 1016, {"data": 127, "model": 8}),
        ({"data": 2, "model": 4}, 6, {"data": 3, "model": 2}),
        ({"data": -1, "stage": 2}, 3, {"data": 3, "stage": 1}),
        ({"data": 2, "model": -1}, 6, {"data": 2, "model": 3}),
    ],
)
def test_a_mesh_is_chosen_for_what_is_left(monkeypatch, axes, left, chosen):
    monkeypatch.setattr(devices, "current_attempt", lambda: type("Attempt", (), {"full_count": 2048}))
    assert devices.mesh_left(axes, left) == chosen
