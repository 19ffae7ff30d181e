"""Three updates of each objective beside TRL's, and the chat templates that it ships."""

import re
from pathlib import Path

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from train.helpers import chat, encoder_of, examples_of, write_model, write_tokenizer

import meshloom as ml

pytestmark = pytest.mark.pytorch

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

# Nothing follows the end of a turn, so both score the same tokens.
TEMPLATE = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}{{ '<|open|>assistant\n' if add_generation_prompt }}"  # noqa: E501
ANSWERS = [[chat("", text)[1:] for text in (" the" * n + "!", "é" * (5 - n))] for n in range(5)]
DATA = {
    "sft": [{"prompt": chat(f"{n}?"), "completion": good} for n, (good, _) in enumerate(ANSWERS)],
    "dpo": [{"prompt": chat(f"{n}?"), "chosen": good, "rejected": bad} for n, (good, bad) in enumerate(ANSWERS)],
    "grpo": [{"prompt": chat("the" * n + "?")} for n in range(5)],
}


def oddness(completion_ids, **_):
    return [float(np.mean(np.array(ids) % 2)) for ids in completion_ids]


def by_trl(objective, source, out, samples):
    common = {"output_dir": out, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    common |= {"max_grad_norm": 0, "bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no"}
    common |= {"report_to": "none", "per_device_train_batch_size": 5, "gradient_checkpointing": False}
    data = datasets.Dataset.from_list(DATA[objective])
    if objective == "sft":
        trainer = trl.SFTTrainer(str(source), trl.SFTConfig(**common), train_dataset=data)
    elif objective == "dpo":
        trainer = trl.DPOTrainer(str(source), args=trl.DPOConfig(**common, beta=0.2), train_dataset=data)
    else:
        common |= {"per_device_train_batch_size": 20, "num_generations": 4, "beta": 0.2, "temperature": 0.8}
        trainer = trl.GRPOTrainer(str(source), oddness, trl.GRPOConfig(**common), train_dataset=data)

        def replay(prompt_ids, *_, **__):
            return [samples[trainer.state.global_step][tuple(ids)].pop() for ids in prompt_ids], None, None

        trainer._generate_single_turn = replay
    trainer.train()
    trainer.model.save_pretrained(out)
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("mesh", ["data:1", "data:2,model:3"])
@pytest.mark.parametrize("objective", DATA)
def test_three_updates_equal_trls(tmp_path, objective, mesh):
    source, samples = write_tokenizer(write_model(tmp_path / "model"), TEMPLATE), []

    def reward(prompts, completion_ids, **_):
        samples.append({})
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            samples[-1].setdefault(tuple(encoder.prompt(prompt).tolist()), []).append(ids)
        return oddness(completion_ids)

    encoder, sampling = encoder_of(source), {"reward": reward, "samples": 4, "max_tokens": 6, "temperature": 0.8}
    options = {"sft": {}, "dpo": {"beta": 0.2}, "grpo": {"beta": 0.2, **sampling}}[objective]
    options |= {"optimizer": optax.sgd(0.1), "steps": 3, "batch": 5, "eval": "none", "mesh": mesh}
    run = ml.train(DATA[objective], model=source, objective=objective, out=tmp_path / "run", **options)
    theirs = by_trl(objective, source, tmp_path / "theirs", samples)
    np.testing.assert_allclose([row["loss"] for row in run.metrics], theirs, rtol=0, atol=1e-4)
    first, ours, theirs = (
        load_file(x / "model.safetensors") for x in (source, run.export(tmp_path / "ours"), tmp_path / "theirs")
    )
    assert max(np.abs(theirs[name] - first[name]).max() for name in first) > 0.01
    for name in first:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=5e-5)


def test_the_balance_loss_and_a_saved_model_are_transformers_own(tmp_path):
    model, params = ml.models.load(write_model(tmp_path, "mixtral", balance=0.5))
    ids = np.random.default_rng(0).integers(270, size=(3, 9))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(ids), labels=torch.tensor(ids))
    assert theirs.aux_loss > 1 and float(model.loss(params, ids)) == pytest.approx(theirs.loss.item(), rel=1e-5)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tide", "arguments": '{"port": "SAID0"}'}}
TOOL = {"name": "tide", "description": "HEARD9", "parameters": {"type": "object", "properties": {}, "required": []}}
CHATS = [
    {"messages": chat("HEARD1", "SAID1", "HEARD2", "SAID2")},
    {"messages": [turn("system", "HEARD0"), *chat("HEARD1", "SAID1")]},
    {"messages": [turn("developer", "HEARD0"), *chat("HEARD1", "SAID1")]},
    {"messages": [*chat("HEARD1", "SAID1"), turn("system", "HEARD0"), *chat("HEARD2", "SAID2")]},
    {"messages": chat("HEARD1", "<think>\nSAID0\n</think>\n\nSAID1")},
    {"messages": chat("HEARD1", "<think>\nSAID0\n</think>\n\nSAID1", "HEARD2", "SAID2")},
    {"messages": [*chat("HEARD1"), turn("assistant", "SAID1", reasoning_content="SAID0")]},
    {"messages": [*chat("HEARD1"), turn("assistant", "SAID1", thinking="SAID0"), *chat("HEARD2", "SAID2")]},
    {
        "messages": [
            *chat("HEARD1"),
            turn("assistant", None, tool_calls=[CALL]),
            turn("tool", "HEARD2", tool_call_id=CALL["id"]),
            turn("assistant", "SAID2"),
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
]


def test_each_template_scores_all_that_the_assistant_says_and_nothing_else_or_is_refused(tmp_path):
    encoder, faults, kept = encoder_of(write_tokenizer(tmp_path)), [], set()
    files = [x for x in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja")) if "_training" not in x.name]
    for file in files:
        encoder.tokenizer.extend([], file.read_text("utf-8"))
        vars(encoder).pop("template", None)
        for number, record in enumerate(CHATS):
            try:
                ((ids, scored),) = examples_of(encoder, [record])[0].texts
            except ValueError as error:
                assert str(error).startswith("line 1: the chat template")
                continue
            said, heard = (
                set(re.findall(r"(?:SAID|HEARD)\d", encoder.tokenizer.decode(ids[x]))) for x in (scored, ~scored)
            )
            if (said, heard) != tuple(set(re.findall(rf"{word}\d", str(record))) for word in ("SAID", "HEARD")):
                faults.append((file.stem, number, said, heard))
            kept.add((file.stem, number))
    assert not faults
    assert kept >= {
        ("qwen3", 4),
        ("qwen3", 6),
        ("qwen3", 8),
        ("qwen2_5", 8),
        ("llama3_1", 8),
        ("gptoss", 6),
        ("gemma", 0),
    }
