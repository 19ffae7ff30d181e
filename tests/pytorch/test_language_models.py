"""Transformers' causal language models through `ml.models.load` and `ml.train`, against Transformers itself."""

import json
from functools import partial

import numpy as np
import pytest
from commands import run_main
from train.helpers import RECORDS, chat, unpacked, write_lines, write_tokenizer

import meshloom as ml
from meshloom._train.objectives.registry import objective_of
from meshloom._train.settings import Settings
from meshloom.models._registry import family_of

torch = pytest.importorskip("torch")
import transformers  # noqa: E402

pytestmark = pytest.mark.pytorch
SIZES = {"vocab_size": 270, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 128, "eos_token_id": 2, "bos_token_id": 0}
KINDS = {
    "gemma3_text": {"num_key_value_heads": 2, "head_dim": 4, "sliding_window": 5},
    # Its checkpoints hold each expert apart, and its router has a buffer.
    "glm4_moe": {"num_key_value_heads": 2, "n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    # Its convolutions would carry one text into the next.
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "phi": {},
}
IDS = np.random.default_rng(0).integers(3, 270, (3, 12))
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "warmup": 0, "schedule": "constant", "clip": 0, "eval": "none"}


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(ml, "initialize", lambda cpu_devices: None)
    monkeypatch.setattr("meshloom._train.data.tokenizer.ModelTokenizer.sample_tokens", 2)
    monkeypatch.chdir(tmp_path)


def published(folder, kind):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind])
    )
    with torch.no_grad():
        for weight in {x.data_ptr(): x for x in model.state_dict().values()}.values():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(write_tokenizer(folder))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def loss_on_chats(model, source):
    ids, scored = map(torch.tensor, unpacked(source, RECORDS))
    return model(input_ids=ids.long(), labels=ids.long().masked_fill(~scored, -100)).loss


@pytest.fixture
def command(monkeypatch, capsys):
    return partial(run_main, monkeypatch, capsys)


def exported(command, to):
    result = command("checkpoint", "convert", "run", to, "--to", to)
    assert result.status == 0, result.errors
    return to


@pytest.mark.parametrize(("kind", "packs"), [("gemma3_text", True), ("lfm2", False)])
def test_a_loaded_model_scores_packs_and_generates_as_transformers_does(kind, packs, tmp_path):
    theirs, ids = published(tmp_path / "base", kind), torch.tensor(IDS)
    model, params = ml.models.load("base")
    np.testing.assert_allclose(model.logits(params, IDS), theirs(ids).logits.detach(), 1e-3, 1e-4)
    expected = theirs.generate(ids[:1], max_new_tokens=3, do_sample=False, eos_token_id=None)[:, -3:]
    assert model.generate(params, IDS[:1], 3, end_tokens=()).tolist() == expected.tolist()
    segments = np.broadcast_to(np.arange(12) // 6, IDS.shape)
    if packs:
        halves = ids.view(6, 6)
        np.testing.assert_allclose(
            model.loss(params, IDS, segments=segments), theirs(halves, labels=halves).loss.item(), 1e-5
        )
    else:
        with pytest.raises(ValueError, match="cannot keep the texts of a row apart"):
            model.loss(params, IDS, segments=segments)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("glm4_moe", {"mesh": "data:2,expert:2"}),
        pytest.param(
            "gemma3_text", {"mesh": "data:1,stage:2", "microbatches": 2, "batch": 8}, marks=pytest.mark.exhaustive
        ),
        pytest.param("lfm2", {"mesh": "data:2,model:3"}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_step_and_its_export_are_transformers_own(kind, options, tmp_path, command):
    theirs = published(tmp_path / "base", kind)
    run = ml.train(RECORDS, model="base", steps=1, out="run", **SGD | {"batch": 7} | options)
    assert family_of(run.model).packs(run.model) == (kind != "lfm2")
    if options.get("batch"):  # An eighth example comes from the next pass.
        assert run.summary["bubble"] > 0
        return
    (loss := loss_on_chats(theirs, tmp_path / "base")).backward()
    np.testing.assert_allclose(run.summary["loss"], loss.item(), 1e-5)
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    ours = transformers.AutoModelForCausalLM.from_pretrained(exported(command, "huggingface"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_adapters_export_to_peft_and_merged(tmp_path, command):
    import peft

    base = published(tmp_path / "base", "phi")
    run = ml.train(RECORDS, model="base", steps=2, out="run", lora=2, lora_alpha=6, lora_dropout=0.1, **SGD)
    expected, ids = run.model.logits(run.params, IDS), torch.tensor(IDS)
    assert np.abs(expected - base(ids).logits.detach().numpy()).max() > 0.01
    merged = transformers.AutoModelForCausalLM.from_pretrained(exported(command, "huggingface"))
    for model in (merged, peft.PeftModel.from_pretrained(base, exported(command, "peft")).eval()):
        np.testing.assert_allclose(model(ids).logits.detach(), expected, 1e-3, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["gemma3_text", "lfm2"])
def test_preferences_and_rewards(kind, tmp_path):
    published(tmp_path / "base", kind)
    pairs = [
        {"prompt": chat(f"{n}?"), "chosen": chat("", "the " * n)[1:], "rejected": chat("", "no")[1:]} for n in (1, 2, 3)
    ]
    run = ml.train(pairs, model="base", objective="dpo", steps=2, batch=3, **SGD)
    np.testing.assert_allclose(run.metrics[0]["loss"], np.log(2), 1e-5)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("base")
    ids, scored = map(torch.tensor, unpacked(tmp_path / "base", pairs, objective_of(Settings(objective="dpo"))))

    def margins(model):
        logs = model(ids.long()).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None].long())[..., 0]
        return (logs * scored[:, 1:]).sum(1).view(-1, 2) @ torch.tensor([1.0, -1.0])

    before = margins(theirs).detach()
    (-torch.nn.functional.logsigmoid(0.1 * (margins(theirs) - before)).mean()).backward()
    torch.optim.SGD(theirs.parameters(), 0.1).step()
    expected = -torch.nn.functional.logsigmoid(0.1 * (margins(theirs) - before)).mean()
    np.testing.assert_allclose(run.metrics[1]["loss"], expected.item(), 1e-3)

    def length(completions, **_):
        return [len(answer[0]["content"]) for answer in completions]

    prompts = [{"prompt": pair["prompt"]} for pair in pairs]
    run = ml.train(
        prompts, model="base", objective="grpo", reward=[length], samples=3, max_tokens=4, steps=1, batch=2, **SGD
    )
    assert run.metrics[0]["gradient_norm"] > 0


OWN_CODE = """
import pathlib
import transformers

pathlib.Path("ran").touch()


class Config(transformers.PhiConfig):
    model_type = "homemade"


class Model(transformers.PhiForCausalLM):
    config_class = Config
"""


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch, command):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    theirs, file = published(tmp_path / "base", "phi"), tmp_path / "base" / "config.json"
    names = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "homemade", "auto_map": names}))
    (tmp_path / "base" / "own.py").write_text(OWN_CODE)
    result = command("train", write_lines(tmp_path / "chats.jsonl", RECORDS), "--from", "base")
    assert result.status == 1 and "--trust-remote-code" in result.errors and not (tmp_path / "ran").exists()
    model, params = ml.models.load("base", trust_remote_code=True)
    np.testing.assert_allclose(model.logits(params, IDS), theirs(torch.tensor(IDS)).logits.detach(), 1e-3, 1e-4)
    assert (tmp_path / "ran").exists()


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    published(tmp_path / "base", "phi")
    file = tmp_path / "base" / "config.json"
    config = json.loads(file.read_text())
    for change, words in [
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "also holds model.layers.1"),
        ({"intermediate_size": 8}, "shape"),
        ({"model_type": "vit"}, "not a causal language model"),
    ]:
        file.write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=words):
            ml.models.load("base")


@pytest.mark.exhaustive
def test_bfloat16_new_tokens_resuming_and_talking(tmp_path, command):
    published(tmp_path / "base", "phi")
    options = {"model": "base", "lora": 2, "add_tokens": [f"<{n}>" for n in range(6)], **SGD}
    whole = ml.train(RECORDS, steps=2, out="whole", precision="bfloat16", **options)
    wide = ml.train(RECORDS, steps=1, out="wide", precision="float32", **options)
    np.testing.assert_allclose(whole.metrics[0]["loss"], wide.metrics[0]["loss"], 2e-2)
    ml.train(RECORDS, steps=1, out="run", precision="bfloat16", **options)
    assert ml.train(RECORDS, steps=2, out="run").summary["loss"] == whole.summary["loss"]
    ours = transformers.AutoModelForCausalLM.from_pretrained(exported(command, "huggingface"))
    assert ours.lm_head.bias.shape == (272,)
    assert command("generate", "run", "the", "--max-tokens", "2").status == 0
