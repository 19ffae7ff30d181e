"""Every recorded write to a TensorFlow variable, or the documented difference from it."""

import json
from pathlib import Path

import numpy as np
import pytest

import meshloom as ml

pytestmark = pytest.mark.many_programs

CASES = json.loads((Path(__file__).parents[1] / "data/state/variables.json").read_text())["cases"]
NUMPY_SCATTERS = {"scatter_min": np.minimum.at, "scatter_max": np.maximum.at}


def name(case):
    keys = ("replicas", "synchronization", "aggregation", "context", "op", "dtype")
    return "-".join(str(case[key]).lower() for key in keys)


def on_read(case):
    return case["synchronization"] == "ON_READ"


def refusal(case):
    """Words from the error that the write must raise, if it must."""
    if on_read(case):
        return "not defined for an on_read" if case["op"].startswith("scatter") else None
    if case["context"] == "replica" and case["aggregation"] == "NONE":
        return "different value on each replica"
    if case["context"] == "replica" and case["aggregation"] in ("SUM", "MEAN"):
        summable = case["op"].startswith("assign") or case["op"] in ("scatter_add", "scatter_sub")
        return None if summable else "has no meaning"
    return None


def in_a_loop(case):
    """Whether a cross-replica write runs in a loop's step. The rest run uncompiled."""
    uncompiled = case["replicas"] == 2 and (on_read(case) or case["aggregation"] == "NONE")
    return case["context"] == "cross_replica" and not refusal(case) and not uncompiled


def initial(case):
    return np.array(case["initial"], case["dtype"])


def create(case):
    return ml.Variable(
        initial(case)[0],
        mesh=ml.Mesh({"data": case["replicas"]}),
        synchronization=case["synchronization"].lower(),
        aggregation=case["aggregation"].lower(),
    )


def arguments(case):
    """A row for each caller. Short scatters are filled up with an index that is out of range."""
    if case["op"].startswith("assign"):
        return (np.array(case["args"], case["dtype"]),)
    shape = len(case["args"]), max(len(each["indices"]) for each in case["args"])
    indices, values = np.full(shape, 99), np.ones(shape + initial(case).shape[2:], case["dtype"])
    for row, each in enumerate(case["args"]):
        indices[row, : len(each["indices"])] = each["indices"]
        values[row, : len(each["indices"])] = each["values"]
    return indices, values


def write(variable, op, rows):
    getattr(variable, op)(*(row[0] for row in rows))


def write_per_replica(writes, replicas):
    """All of the (variable, op, arguments) in one program."""

    def all_writes(slices):
        for (variable, op, _), rows in zip(writes, slices, strict=True):
            write(variable, op, rows)

    ml.replicate(all_writes, ml.Mesh({"data": replicas}))([rows for _, _, rows in writes])


def prepare(replicas):
    """Each case's variable by name. Compiling is the cost, so most writes are done here, in two programs."""
    cases = [case for case in CASES if case["replicas"] == replicas and case.get("error_at") != "create"]
    variables = {name(case): create(case) for case in cases}
    writes = [(variables[name(case)], "assign", (initial(case),)) for case in cases if on_read(case)]
    for case in cases:
        if case["context"] == "replica" and not refusal(case):
            writes.append((variables[name(case)], case["op"], arguments(case)))
    write_per_replica(writes, replicas)

    def step(state, batch):
        for case in filter(in_a_loop, cases):
            write(variables[name(case)], case["op"], arguments(case))
        return state, None

    ml.Loop(step, {}, mesh=ml.Mesh({"data": replicas}), update="replicated").step()
    return variables


@pytest.fixture(scope="module")
def variables():
    return prepare(2) | prepare(4)


def expected(case):
    """The components, or None where only their total is defined, and the value as read, if there is one."""
    before = initial(case)
    if refusal(case):
        reads = {"SUM": before.sum(0), "MEAN": before.mean(0), "NONE": None} if on_read(case) else {}
        return before, reads.get(case["aggregation"], before[0])
    if case["context"] == "cross_replica":
        *indices, value = (rows[0] for rows in arguments(case))
        sign = -1 if case["op"] == "assign_sub" else 1
        kept = before * (case["op"] != "assign")
        if on_read(case) and case["aggregation"] == "SUM" and ("error" in case or case["dtype"] == "int32"):
            return None, kept.sum(0) + sign * value
        if on_read(case) and "error" in case:
            return kept + sign * value, None
        if "error" in case:
            after = before[0].copy()
            NUMPY_SCATTERS.get(case["op"], np.ndarray.__setitem__)(after, *indices, value)
            return np.broadcast_to(after, before.shape), after
    assert "error" not in case
    return case["components"], case.get("read")


@pytest.mark.parametrize("case", CASES, ids=name)
def test_recorded_write(case, variables):
    if case.get("error_at") == "create":
        with pytest.raises(ValueError, match="cannot hold the mean"):
            create(case)
        return
    variable = variables[name(case)]

    def attempt():
        if case["context"] == "replica":
            write_per_replica([(variable, case["op"], arguments(case))], case["replicas"])
        else:
            write(variable, case["op"], arguments(case))

    if refusal(case):
        with pytest.raises(ValueError, match=refusal(case)):
            attempt()
    elif case["context"] == "cross_replica" and not in_a_loop(case):
        attempt()

    components, read = expected(case)
    assert variable.components.dtype == case["dtype"]
    if components is not None:
        np.testing.assert_array_equal(variable.components, components)
    if read is None:
        with pytest.raises(ValueError, match="no single value"):
            _ = variable.value
    else:
        assert variable.value.dtype == case["dtype"]
        np.testing.assert_array_equal(variable.value, read)
