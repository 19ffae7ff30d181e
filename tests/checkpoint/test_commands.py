import json
import os
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
from checkpoint_helpers import DATA, assert_same, chunks, command, flip, noise
from commands import invoke, run_main
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

import meshloom as ml
from meshloom.models import GPT2

FLAT = {
    "count": np.array(2**40),
    "params/b": np.array([1.5, 2], ml_dtypes.bfloat16),
    "params/empty": np.zeros((0, 2), np.int8),
    "params/w": noise(8, 4),
}


@pytest.fixture
def run(tmp_path):
    params = {path[7:]: value for path, value in FLAT.items() if path != "count"}
    with ml.CheckpointManager(tmp_path / "run" / "checkpoints") as manager:
        manager.save(1, {"count": 2**40 + 1, "params": params | {"w": FLAT["params/w"] + 0.25}})
        manager.save(2, {"count": 2**40, "params": params}, position=16)
    return tmp_path / "run"


def step(run, number):
    return run / "checkpoints" / f"step-{number:08d}"


@pytest.mark.lowest
def test_ls(run):
    report = command("ls", run, "--json")
    assert (report["step"], report["position"], report["bytes"]) == (2, 16, 140)
    assert report["checkpoints"] == [str(step(run, 1)), str(step(run, 2))]
    assert {array["path"]: tuple(array["shape"]) for array in report["arrays"]} == {
        path: value.shape for path, value in FLAT.items()
    }
    rows = [line.split() for line in command("ls", step(run, 1)).splitlines()]
    assert ["params/w", "(8,", "4)", "float32", "128", "B"] in rows


@pytest.mark.lowest
def test_a_missing_argument_is_named():
    """Some pairs of Typer and Click let it through as None."""
    result = invoke("checkpoint", "ls")
    assert result.exit_code == 2
    assert "Missing argument" in result.output


@pytest.mark.lowest
def test_verify_names_all_that_is_damaged(run):
    assert command("verify", run).count(": ok") == 2
    flip(chunks(step(run, 2), "params/w")[0])
    (chunks(step(run, 2), "count")[0].parent / "zarr.json").unlink()
    report = command("verify", run, "--json", status=1)
    assert [(checkpoint["ok"], len(checkpoint["problems"])) for checkpoint in report["checkpoints"]] == [
        (True, 0),
        (False, 2),
    ]
    output = command("verify", step(run, 2), status=1)
    assert "'params/w'" in output and "zarr.json" in output
    assert "warning: skipping" in command("diff", run, step(run, 1))


@pytest.mark.lowest
def test_diff(run, tmp_path):
    assert "4 arrays the same, 0 different" in command("diff", run, step(run, 2))
    assert command("diff", step(run, 1), run, "--json", status=1)["changed"] == [
        {"path": "count", "values_that_differ": 1, "max_difference": 1},
        {"path": "params/w", "values_that_differ": 32, "max_difference": pytest.approx(0.25)},
    ]
    assert command("diff", step(run, 1), run, "--atol", 1, "--json")["equal"]
    ml.save(tmp_path / "a", {"big": np.int64(2**62), "nan": [np.nan, 1.0], "shape": noise(2), "old": 1})
    ml.save(tmp_path / "b", {"big": np.int64(2**62 + 1), "nan": [np.nan, np.nan], "shape": np.ones(3), "new": 1})
    lines = command("diff", tmp_path / "a", tmp_path / "b", status=1).splitlines()
    assert [line.split()[0] for line in lines] == ["big", "nan/1", "shape", "old", "new", "1"]
    assert lines[2].endswith("shape [2] against [3]; dtype float32 against float64")


@pytest.mark.lowest
def test_to_one_safetensors_file_and_back(run, tmp_path):
    command("convert", run, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), FLAT)
    report = command("convert", tmp_path / "out.safetensors", tmp_path / "back", "--json")
    assert (report["from"], report["to"], report["arrays"]) == ("safetensors", "meshloom", 4)
    assert_same(ml.restore(tmp_path / "back"), FLAT)
    assert command("diff", run, tmp_path / "out.safetensors", "--json")["equal"]


@pytest.mark.lowest
def test_to_sharded_safetensors_and_back(run, tmp_path):
    command("convert", run, tmp_path / "out", "--max-shard-size", "0.1kB", "--separator", ".")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert index["weight_map"]["params.w"] == "model-00002-of-00002.safetensors"
    assert_same(load_file(tmp_path / "out" / index["weight_map"]["params.w"]), {"params.w": FLAT["params/w"]})
    command("convert", tmp_path / "out", tmp_path / "back", "--separator=.")
    assert_same(ml.restore(tmp_path / "back"), FLAT)


@pytest.mark.lowest
def test_a_prefix_and_narrowing(run, tmp_path):
    command("convert", run, tmp_path / "out.safetensors", "--prefix", "params", "--dtype", "bfloat16")
    expected = {
        "b": FLAT["params/b"],
        "empty": FLAT["params/empty"],
        "w": noise(8, 4).astype(ml_dtypes.bfloat16),
    }
    assert_same(load_file(tmp_path / "out.safetensors"), expected)


@pytest.mark.lowest
def test_conversion_overwrites_nothing_and_leaves_nothing_when_it_fails(run, tmp_path):
    out = tmp_path / "out" / "x.safetensors"
    command("convert", run, out)
    for source, destination in ((step(run, 1), out), (out, step(run, 1))):
        with pytest.raises(ml.CheckpointError, match="exists already"):
            command("convert", source, destination)
    flip(chunks(step(run, 2), "params/w")[0])
    with pytest.raises(ml.CheckpointError, match="'params/w'"):
        command("convert", step(run, 2), out.parent, "--max-shard-size", "10")
    assert list(out.parent.iterdir()) == [out]
    assert_same(load_file(out), FLAT)


@pytest.mark.lowest
def test_conversion_refuses_the_source_and_names_of_other_formats(run):
    before = sorted(run.rglob("*"))
    for destination, problem in ((run, "source itself"), (step(run, 2), "source itself"), (run / "o.npz", "a folder")):
        with pytest.raises(ml.CheckpointError, match=problem):
            command("convert", run, destination)
    assert sorted(run.rglob("*")) == before
    command("convert", run, run / "export-1.5")


@pytest.mark.lowest
def test_bad_conversions_are_explained(run, tmp_path, monkeypatch):
    save_file({"a.b": noise(1), "a/b": noise(1)}, tmp_path / "clash.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "clash.safetensors").read_bytes()[:-1])
    for name, file in (("outside", "../clash.safetensors"), ("wrong", "clash.safetensors")):
        (tmp_path / f"{name}.safetensors.index.json").write_text(json.dumps({"weight_map": {"c": file}}))
    for source, options, problem in [
        ("clash.safetensors", ["--separator", "."], "both be named"),
        ("cut.safetensors", [], "cannot read"),
        ("absent.safetensors", [], "cannot read"),
        ("outside.safetensors.index.json", [], "not a .safetensors file beside it"),
        ("wrong.safetensors.index.json", [], "does not hold it"),
        ("absent", [], "no checkpoint at"),
        ("run", ["--to", "huggingface"], "no model configuration"),
        ("run", ["--to", "meshloom"], "already"),
        ("run", ["--prefix", "parms"], "no path starts"),
        ("run", ["--to=meshloom", "--rename=a=b", "--max-shard-size=1kB"], "is for safetensors"),
        ("run", ["--max-shard-size", "big"], "such as 500MB"),
    ]:
        with pytest.raises(ValueError, match=problem):
            command("convert", tmp_path / source, tmp_path / "out", *options)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ImportError, match="pip install tensorflow"):
        command("convert", DATA / "tensorflow" / "basic", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.fixture
def exported(tmp_path):
    model = GPT2(vocabulary=19, context=8, width=8, layers=2, heads=2)
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0)))
    params = structure.unflatten([noise(*leaf.shape, seed=seed) / 2 for seed, leaf in enumerate(leaves)])
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "tokenizer.json").write_text('{"version": "1.0"}')
    extra = {"huggingface": {"config": model.to_config(), "source": str(tmp_path / "base"), "prefix": "params"}}
    with ml.CheckpointManager(tmp_path / "run" / "checkpoints") as manager:
        manager.save(1, {"params": params, "count": 1}, extra=extra)
    assert command("convert", tmp_path / "run", tmp_path / "export", "--json")["to"] == "huggingface"
    return tmp_path / "export", model, params


@pytest.mark.lowest
def test_an_exported_gpt2_loads_again(exported):
    folder, model, params = exported
    assert sorted(file.name for file in folder.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    loaded_model, loaded = ml.models.load(folder)
    assert loaded_model.to_config() == model.to_config()
    jax.tree.map(np.testing.assert_array_equal, loaded, params)


def test_transformers_computes_the_same_logits_from_an_export(exported):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder, model, params = exported
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    ids = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
    logits = theirs(torch.tensor(ids)).logits.detach().numpy()
    np.testing.assert_allclose(logits, jax.jit(model.logits)(params, ids), atol=1e-4)


@pytest.mark.lowest
def test_every_8_bit_float_converts_both_ways_bit_for_bit(tmp_path):
    codes = {
        "F8_E4M3": "e4m3fn",
        "F8_E4M3FNUZ": "e4m3fnuz",
        "F8_E5M2": "e5m2",
        "F8_E5M2FNUZ": "e5m2fnuz",
        "F8_E8M0": "e8m0fnu",
    }
    bits = np.random.default_rng(0).permuted(np.tile(np.arange(256, dtype=np.uint8), (5, 1)), axis=1)
    floats = {code: row.reshape(8, 32).view(f"float8_{codes[code]}") for code, row in zip(codes, bits, strict=True)}
    tree = floats | {"w": noise(3)} | {"scalar": floats["F8_E5M2"][0, 0, ...], "none": floats["F8_E8M0"][:0]}
    ml.save(tmp_path / "saved", tree)
    command("convert", tmp_path / "saved", tmp_path / "w.safetensors")
    written = dict(deserialize((tmp_path / "w.safetensors").read_bytes()))
    assert all((written[code]["dtype"], written[code]["data"]) == (code, floats[code].tobytes()) for code in codes)
    command("convert", tmp_path / "w.safetensors", tmp_path / "back")
    assert_same(ml.restore(tmp_path / "back"), tree)
    assert command("diff", tmp_path / "saved", tmp_path / "w.safetensors", "--json")["equal"]


@pytest.mark.lowest
def test_escape_codes_in_a_file_do_not_reach_the_terminal(tmp_path, monkeypatch, capsys):
    key = "a\x1b[2J\x9b\r\u202eé"
    ml.save(tmp_path / "odd", {key: 1})
    ml.save(tmp_path / "plain", {"b": 1})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": f"{key}.safetensors"}}))
    for words in (["ls", tmp_path / "odd"], ["diff", tmp_path / "odd", tmp_path / "plain"], ["diff", index, index]):
        result = run_main(monkeypatch, capsys, "checkpoint", *words)
        assert r"a\x1b[2J\x9b\r\u202eé" in result.output + result.errors
        assert (result.output + result.errors).replace("\n", "").isprintable()
    assert command("ls", tmp_path / "odd", "--json")["arrays"][0]["path"] == key


@pytest.mark.lowest
def test_a_huge_or_deeply_nested_index_is_refused(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text("[" * 100_000)
    for size, message in ((100_000, "no readable weight_map"), (20 << 30, "over the limit")):
        os.truncate(index, size)
        with pytest.raises(ml.CheckpointError, match=message):
            command("convert", index, tmp_path / "saved")
