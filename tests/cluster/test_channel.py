"""The side channel between real processes. They need no JAX, so they start fast."""

import json
import os
import re
import signal
import socket
import sys
import textwrap
import threading

import pytest
from processes import LAUNCH, by_hand, free_address, launch, python, records, run_all

from meshloom import _cluster
from meshloom._cluster import wire
from meshloom._cluster.channel import Channel
from meshloom._cluster.faults import Timeouts
from meshloom._cluster.identity import Identity

pytestmark = pytest.mark.processes

SECRET = {"MESHLOOM_SECRET": "ours"}
JOIN = """
import contextlib, json, os, signal, socket, sys, threading, time
from meshloom import _cluster
from meshloom._cluster import faults, wire
from meshloom._cluster.channel import Channel
from meshloom._cluster.faults import Timeouts

rank = int(os.environ["MESHLOOM_RANK"])
address = wire.parse_address(os.environ["MESHLOOM_COORDINATOR"])
channel = _cluster._channel = Channel(rank, int(os.environ["MESHLOOM_PROCESS_COUNT"]), Timeouts.choose())
with faults.joining():
    channel.join(*address) if rank else channel.host(wire.listen(*address))
    channel.exchange("start-up")

def show(name, value):
    print(f"{name}={json.dumps(value)}", flush=True)
"""


def member(body=""):
    return python(JOIN + textwrap.dedent(body))


def test_alone_every_call_returns_at_once():
    payload = object()
    with _cluster.compiling():
        _cluster.agree("anything", {"mesh": "data:2"})
    assert _cluster.exchange("anything", payload) == [payload]


@pytest.fixture(scope="module")
def conversation():
    body = """
    def talk(topic):
        heard[topic] = [_cluster.exchange(topic, [topic, turn, rank]) for turn in range(100)]

    heard = {}
    threads = [threading.Thread(target=talk, args=(topic,)) for topic in "abc"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    show("heard", heard)
    show("sizes", [len(text) for text in _cluster.exchange("large", "é\\n" * 10**6 * rank)])

    nested = [b"[" * depth + b"\\n" for depth in (4000, 20_000)]
    for junk in [b"GET / HTTP/1.1\\r\\n\\r\\n", b"[]\\n", b'{"type": "call"}\\n', b"x" * 10**4, *nested]:
        with socket.create_connection(address) as stray, contextlib.suppress(ConnectionError):
            stray.sendall(junk)
            while stray.recv(1000):
                pass
    if rank == 1:
        idle = [socket.create_connection(address) for _ in range(100)]
        show("oldest", [json.loads(line)["type"] for line in idle[0].makefile()])
    try:
        _cluster.exchange("after", {1j})
    except TypeError as error:
        show("refused", str(error))
    show("after", _cluster.exchange("after", (rank,)))

    _cluster.agree("equal", {"sizes": {"a": 1, "b": (2,)} if rank else {"b": [2], "a": 1}})
    state = ["w"] * 500 + ["odd" if rank == 1 else "even"] + ["w"] * 500
    try:
        _cluster.agree("unequal", {"mesh": 4, "state": state})
    except ValueError as error:
        show("disagreement", str(error))
    """
    results = by_hand(member(body), 3)
    assert [result.returncode for result in results] == [0] * 3, [result.stderr for result in results]
    return "".join(result.stdout for result in results)


def test_threads_exchange_on_their_own_topics_in_order(conversation):
    expected = {topic: [[[topic, turn, rank] for rank in range(3)] for turn in range(100)] for topic in "abc"}
    assert records(conversation, "heard") == [expected] * 3


def test_payloads_may_be_larger_than_a_socket_buffer(conversation):
    assert records(conversation, "sizes") == [[0, 2 * 10**6, 4 * 10**6]] * 3


def test_stray_connections_and_bad_payloads_harm_nothing(conversation):
    assert records(conversation, "refused") == ["processes exchange JSON values only, not set"] * 3
    assert records(conversation, "after") == [[[0], [1], [2]]] * 3
    assert records(conversation, "oldest") == [["challenge"]], "a connection that says nothing is dropped in time"


def test_a_disagreement_shows_the_ranks_and_where_their_values_differ(conversation):
    messages = records(conversation, "disagreement")
    assert messages == messages[:1] * 3
    for part in ["disagree on state", '"even"', "on rank 0 and rank 2", '"odd"', "on rank 1"]:
        assert part in messages[0]
    assert len(messages[0]) < 600


def test_a_death_ends_ranks_that_are_busy_even_if_a_forked_child_lives_on():
    body = """
    if rank == 1:
        if (child := os.fork()) == 0:
            time.sleep(600)
        show("child", child)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
    """
    results = by_hand(member(body), 3)
    os.kill(records(results[1].stdout, "child")[0], signal.SIGKILL)
    assert [result.returncode for result in results] == [1, -signal.SIGKILL, 1]
    assert all("rank 1 died" in results[rank].stderr for rank in (0, 2))


def test_an_exception_on_one_rank_is_told_to_the_others():
    waiter, _ = by_hand(member("1 / (rank - 1); _cluster.exchange('step')"))
    assert waiter.returncode == 1
    assert "HostError: rank 1 failed with ZeroDivisionError: division by zero" in waiter.stderr


def test_rank_0_outlasts_a_rank_that_cannot_unwind():
    """JAX would abort that rank if rank 0 went first."""
    body = """
    channel.set_timeouts(Timeouts(stall=1))
    if rank == 1:
        ordinary_exit = os._exit
        os._exit = lambda status: (show("rank 0 is there", is_listening()), ordinary_exit(status))

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(address) == 0

        time.sleep(600)
    _cluster.exchange("step")
    """
    first, second = by_hand(member(body))
    assert (first.returncode, second.returncode, records(second.stdout, "rank 0 is there")) == (1, 1, [True])


@pytest.mark.parametrize(("kind", "status"), [("stalled", 1), ("died", 128 + signal.SIGABRT)])
def test_an_abort_is_not_the_status_of_a_rank_that_had_stalled(kind, status):
    body = f"""
    import os, resource
    from meshloom._cluster.faults import Fault, report

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    report(Fault({kind!r}, [0], "rank 0 {kind}"))
    os.abort()
    """
    assert launch("--", *python(textwrap.dedent(body))).returncode == status


def test_a_stopped_coordinator_is_named_and_killed():
    body = """
    channel.set_timeouts(Timeouts(stall=2))
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    _cluster.exchange("step")
    """
    result = launch("-n", 2, "--", *member(body))
    assert result.returncode == 1
    assert "the job failed: rank 0 stalled" in result.stderr.splitlines()[-1]


def test_hosts_that_count_differently_are_told_so():
    shared = {"MESHLOOM_COORDINATOR": free_address()}
    ranks = [shared | {"MESHLOOM_RANK": rank, "MESHLOOM_PROCESS_COUNT": 2 + rank} for rank in range(2)]
    for result in run_all([member()] * 2, ranks):
        assert result.returncode == 1
        assert "rank 1 expects 3 processes, but rank 0 expects 2" in result.stderr


def test_two_launches_with_one_coordinator_do_not_mix(tmp_path):
    """The first job's rank 1 is late, and only the second job's rank 1 gets as far as calling."""
    late = f"until [ -e {tmp_path}/refused ]; do sleep 0.02; done"
    scripts = [
        f'[ $MESHLOOM_RANK = 0 ] || {late}; exec "$@" 1',
        f'if [ $MESHLOOM_RANK = 1 ]; then "$@" 100; touch {tmp_path}/refused; exit 1; fi; {late}',
    ]
    body = 'show("sum", sum(_cluster.exchange("sum", int(sys.argv[1]))))'
    options = ["-n", 2, "--coordinator", free_address(), "--"]
    first, second = run_all([[*LAUNCH, *options, "sh", "-c", script, "sh", *member(body)] for script in scripts])
    assert (first.returncode, records(first.stdout, "sum")) == (0, [2, 2]), first.stderr
    assert second.returncode == 1
    assert "is the coordinator of another job" in second.stderr.splitlines()[-1]


def test_machines_join_only_with_the_same_secret():
    options = [*LAUNCH, "--hosts", 2, "--coordinator", free_address(), "--host-index"]
    job = ["--", *member('show("ranks", _cluster.exchange("ranks", rank))')]
    wrong_then_right = 'MESHLOOM_SECRET=other "$@"; MESHLOOM_SECRET= "$@"; exec "$@"'
    commands = [[*options, 0, *job], ["sh", "-c", wrong_then_right, "sh", *options, 1, *job]]
    first, second = run_all(commands, [SECRET] * 2)
    assert (first.returncode, first.stderr, second.returncode) == (0, "", 0)
    assert records(first.stdout + second.stdout, "ranks") == [[0, 1]] * 2
    assert second.stderr.count("the job failed: rank 1 was refused") == 1
    assert second.stderr.count("--hosts 2 needs a secret") == 1


ALONE = {
    "computes": "while time.monotonic() < end: pass",
    "logs": "while time.monotonic() < end: print('.'), time.sleep(0.1)",
    "runs a program": "subprocess.run(['timeout', '3', 'sh', '-c', 'while :; do :; done'])",
    "downloads": """
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
            far = server.accept()[0]
            while time.monotonic() < end:
                far.send(bytes(4096)), near.recv(4096), time.sleep(0.1)
    """,
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes")
@pytest.mark.parametrize("work", [pytest.param(x, marks=pytest.mark.exhaustive) if x == "logs" else x for x in ALONE])
@pytest.mark.slow
def test_a_rank_that_works_alone_is_waited_for_until_it_hangs(work, monkeypatch):
    monkeypatch.setenv("MESHLOOM_STALL_TIMEOUT", "1")
    body = f"""
    import subprocess

    end = time.monotonic() + 3
    if rank == 1:
        exec({textwrap.dedent(ALONE[work])!r})
    show("met", _cluster.exchange("step", rank))
    while rank == 1:
        time.sleep(0.1)
    _cluster.exchange("step")
    """
    waiter, _ = by_hand(member(body))
    assert (waiter.returncode, records(waiter.stdout, "met")) == (1, [[0, 1]]), waiter.stderr
    assert re.search(r"still at work, after others have waited \d s: rank 1 is in the script's own code", waiter.stderr)
    assert "rank 1 stalled" in waiter.stderr


def test_a_coordinator_must_prove_itself_too():
    def welcome_anyone():
        with listener.accept()[0] as connection:
            connection.sendall(wire.encode({"type": "challenge", "challenge": "a"}))
            heard.append(json.loads(connection.makefile().readline()))
            connection.sendall(wire.encode({"type": "welcome", "proof": heard[0]["proof"]}))

    heard = []
    with wire.listen(wire.LOOPBACK) as listener:
        threading.Thread(target=welcome_anyone).start()
        with pytest.raises(_cluster.HostError, match="another job"):
            Channel(1, 2, Timeouts(), Identity("open sesame")).join(*listener.getsockname())
    assert "sesame" not in str(heard)


@pytest.mark.slow
def test_a_backend_that_never_starts_has_the_start_up_timeout():
    body = """
    from meshloom._cluster.watch import State, activity

    def start_devices():
        with activity.marked(State.STARTING):
            time.sleep(600)

    channel.set_timeouts(Timeouts(stall=4, startup=1))
    start_devices() if rank else channel.exchange("process indices")
    """
    waiter, _ = by_hand(member(body))
    assert waiter.returncode == 1
    assert "JAX did not start within 1 s: rank 0 is waiting at 'process indices'" in waiter.stderr
    assert re.search(r"rank 1 is starting JAX \(.* in start_devices\)", waiter.stderr)


def test_a_start_that_nothing_else_watches_ends_in_time():
    code = (
        "from meshloom._cluster import faults\nwith faults.within(0.1, 'for a friend'): __import__('time').sleep(600)"
    )
    (result,) = run_all([python(code)])
    assert result.returncode == 1
    assert "this process has waited 0.1 s for a friend" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("index", "message"), [(0, "rank 1 did not join within 1 s"), (1, "rank 0 did not answer at")])
def test_a_host_that_never_starts_is_named(index, message):
    place = ["--hosts", 2, "--host-index", index, "--coordinator", free_address()]
    result = launch(*place, "--startup-timeout", 1, "--", *member(), env=SECRET)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]


def test_launchers_on_two_hosts_restart_together():
    body = """
    if rank == 1 and os.environ["MESHLOOM_RESTARTS"] == "0":
        os._exit(9)
    show("attempts", _cluster.exchange("step", os.environ["MESHLOOM_RESTARTS"]))
    """
    options = ["--hosts", 2, "--coordinator", free_address(), "--max-restarts", 1]
    commands = [[*LAUNCH, *options, "--host-index", index, "--", *member(body)] for index in range(2)]
    for result in run_all(commands, [SECRET] * 2):
        assert result.returncode == 0, result.stderr
        assert records(result.stdout, "attempts") == [["1", "1"]]


def test_a_port_in_use_is_a_transient_fault(monkeypatch):
    monkeypatch.setattr(wire, "_PATIENCE", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(_cluster.HostError, match="the port is in use") as caught,
    ):
        wire.listen(*taken.getsockname())
    assert caught.value.fault.kind == "transient"


def test_a_name_that_does_not_resolve_is_explained(monkeypatch):
    asked = []

    def unknown(host, *args, **kwargs):
        asked.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setattr(wire, "_PATIENCE", 0.5)
    with pytest.raises(OSError, match="the coordinator's host name, 'node0', does not resolve"):
        wire.resolve_coordinator("node0")
    assert set(asked) == {"node0"}


@pytest.mark.parametrize("text", ["node0:7070", "10.0.0.1:1", "[::1]:65535"])
def test_addresses_round_trip(text):
    assert wire.format_address(*wire.parse_address(text)) == text


@pytest.mark.parametrize("text", ["", "node0", "node0:", ":7070", "node0:0", "node0:65536", "node0:http", "::1:7070"])
def test_bad_addresses_are_refused(text):
    with pytest.raises(ValueError, match="must be HOST:PORT"):
        wire.parse_address(text)
