"""Records as examples: their tokens, and which are scored."""

import json

import numpy as np
import pytest
from train.helpers import TEMPLATE, chat, encoder_of, examples_of, write_tokenizer

from meshloom._train.objectives.dpo import DPO
from meshloom._train.objectives.grpo import GRPO

pytest.importorskip("transformers")

TALK = [{"role": "system", "content": "Be brief"}, *chat("the end?", "the end", "Sure?", "Yes ")]

# Each has a habit of some published template. The second text is the conversation with its scored parts in braces.
TEMPLATES = {
    "plain": (
        TEMPLATE,
        "<|open|>system\nBe brief<|close|>\n<|open|>user\nthe end?<|close|>\n<|open|>assistant\n{the end<|close|>}\n"
        "<|open|>user\nSure?<|close|>\n<|open|>assistant\n{Yes <|close|>}\n",
    ),
    "the last turn is special": (
        "{% for m in messages %}{{ m.role[0] }}:{% if loop.last and m.role == 'assistant' %}(hm){% endif %}"
        "{{ m.content }}<|close|>{% endfor %}{{ 'a:' if add_generation_prompt }}",
        "s:Be brief<|close|>u:the end?<|close|>a:{the end<|close|>}u:Sure?<|close|>a:{(hm)Yes <|close|>}",
    ),
    "the system message moves": (
        "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{{ messages[0].content + '|' if loop.revindex < 3 }}{{ m.content }}]"
        "{% else %}{{ m.content | trim + eos_token }}{% endif %}{% endfor %}",
        "<|endoftext|>[the end?]{the end<|close|>}[Be brief|Sure?]{Yes<|close|>}",
    ),
    "something follows the last turn": (
        "{% for m in messages %}{% if m.role == 'none' %}{% continue %}{% endif %}{{ m.role[0] }}:"
        "{% generation %}{{ m.content }}<|close|>{% endgeneration %}{% endfor %}"
        "{{ 'a:' if add_generation_prompt else bos_token }}",
        "s:Be brief<|close|>u:the end?<|close|>a:{the end<|close|>}u:Sure?<|close|>a:{Yes <|close|>}<|endoftext|>",
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role[0] }}>{{ m.content | trim }};{% endfor %}{{ 'a>' if add_generation_prompt }}",
        "s>Be brief;u>the end?;a>{the end;}u>Sure?;a>{Yes;}",
    ),
}


BRIEF = TEMPLATES["no special tokens"][0]
TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}|{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|close|>{% endfor %}"
    "{{ '|' if add_generation_prompt }}"
)


@pytest.fixture
def reader(tmp_path):
    def make(template=TEMPLATE, objective=None, **options):
        encoder = encoder_of(write_tokenizer(tmp_path / "model", template, **options), objective)
        return lambda **record: " / ".join(marked(encoder, x) for x in examples_of(encoder, [record])[0].texts)

    return make


def marked(encoder, text):
    """With braces round each scored stretch."""
    parts = np.split(text.ids, np.flatnonzero(np.diff(text.scored, prepend=False, append=False)))
    texts = [encoder.tokenizer.decode(part.tolist(), special=True) for part in parts]
    return "".join(f"{{{text}}}" if index % 2 else text for index, text in enumerate(texts))


@pytest.mark.lowest
@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("more", [{}, {"weight": 1}], ids=["by the frame", "turn by turn"])
def test_the_assistants_words_and_ends_of_turn_are_scored(reader, name, more):
    template, expected = TEMPLATES[name]
    assert reader(template)(messages=[message | more for message in TALK]) == expected


def test_strings_start_as_the_tokenizer_does_and_end_with_its_end_token(reader):
    one = reader(None, starts=True)
    assert one(text="a b", id=7, messages=None) == "<|endoftext|>{a b<|close|>}"
    assert one(text="a<|close|>") == "<|endoftext|>{a<|close|>}"
    assert one(prompt="Q:", completion="") == "<|endoftext|>Q:{<|close|>}"
    # " the" is one token, and part of it is the completion's.
    assert one(prompt="Q: ", completion="the end") == "<|endoftext|>Q:{ the end<|close|>}"
    assert one(instruction="Add", input="1 1", output="2") == "<|endoftext|>Add\n\n1 1{\n\n2<|close|>}"


PARTS = [{"type": "text", "text": letters} for letters in ("Y", "es")]
SHARED = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": TALK[1:4], "completion": TALK[4:]}, "u>the end?;a>the end;u>Sure?;a>{Yes;}"),
        ({"prompt": chat("q"), "completion": "a"}, "u>q;a>{a;}"),
        (
            {"messages": [TALK[1], TALK[2] | {"weight": 0}, TALK[3], TALK[4] | {"content": PARTS}]},
            "u>the end?;a>the end;u>Sure?;a>{Yes;}",
        ),
        ({"conversations": SHARED, "system": "s"}, "s>s;u>q;a>{a;}"),
        ({"messages": json.dumps(chat("q", "a"))}, "u>q;a>{a;}"),
        ({"messages": list(map(json.dumps, chat("q", "a")))}, "u>q;a>{a;}"),
        ({"instruction": "q", "input": "", "output": "a", "text": "unused"}, "u>q;a>{a;}"),
        ({"instruction": "q", "input": "i", "output": "a", "history": [["b", "c"]]}, "u>b;a>c;u>q\n\ni;a>{a;}"),
        ({"input_ids": [67, 68, 69, 0], "labels": [-100, -100, 69, 0], "attention_mask": [1, 1, 1, 0]}, "ab{c}"),
    ],
)
def test_each_form_is_the_same_kind_of_chat(reader, record, expected):
    assert reader(BRIEF)(**record) == expected


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"é": 1}'}}]},
        {"role": "assistant", "function_call": {"name": "f", "arguments": {"é": 1}}},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"é": 1}}'},
    ],
)
def test_a_tool_call_gets_its_arguments_as_an_object(reader, message):
    expected = '[{"name": "f"}]|Go<|close|>|{{"name": "f", "arguments": {"é": 1}}<|close|>}'
    assert reader(TOOLS)(messages=[*chat("Go"), message], tools='[{"name": "f"}]') == expected


def test_reasoning_is_scored_and_a_template_gets_the_runs_date_and_the_records_variables(reader):
    question, answer = chat("a", "b")
    assert reader(TOOLS)(messages=[question, answer | {"reasoning_content": "hm "}]) == "|a<|close|>|{hm b<|close|>}"
    dated = "{{ strftime_now('%d %b') }}{{ mood }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    assert (
        reader(dated)(messages=[question, answer], chat_template_kwargs={"mood": "!"})
        == "04 May!a<|close|>{b<|close|>}"
    )


FORGETFUL = (
    "{% for m in messages if m.role != 'developer' %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|close|>{% endfor %}"
)
CALL = {"role": "assistant", "content": "b", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("record", "lost"),
    [
        ({"messages": [{"role": "developer", "content": "a"}, *chat("a", "b")]}, r"content of message 1 \(developer\)"),
        ({"messages": chat("a", "<think>c</think>b", "c", "d")}, "content of message 2 .*'c'"),
        ({"messages": [*chat("a"), chat("a", "b")[1] | {"thinking": "b"}]}, "thinking of message 2"),
        ({"messages": [*chat("a"), CALL]}, "a tool call in message 2"),
        ({"messages": chat("a", "b"), "tools": [{"type": "function", "function": {"name": "b"}}]}, "the tool 'b'"),
    ],
)
def test_what_a_template_drops_is_an_error_even_if_the_same_words_come_elsewhere(reader, record, lost):
    with pytest.raises(ValueError, match=f"line 1: the chat template .* leaves out .*{lost}.*--chat-template"):
        reader(FORGETFUL)(**record)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has none; use a chat model"),
        ("{% for %}", "refuses it"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses it: Roles must alternate"),
        ("{{ messages.append(1) }}", "refuses it: .*unsafe"),
    ],
)
def test_a_template_that_cannot_be_used_is_an_error(reader, template, message):
    with pytest.raises(ValueError, match=message):
        reader(template)(messages=chat("a", "b"))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("q"), "chosen": chat("q", "a")[1:], "rejected": chat("q", "b")[1:]},
        {"chosen": chat("q", "a"), "rejected": chat("q", "b")},
        {"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "b")},
        {"question": "q", "chosen": "a", "rejected": "b"},
        {"conversations": SHARED[:1], "chosen": SHARED[1], "rejected": {"from": "gpt", "value": "b"}},
    ],
)
def test_each_form_of_a_pair(reader, record):
    assert reader(BRIEF, DPO())(**record) == "u>q;a>{a;} / u>q;a>{b;}"


def test_the_strings_of_a_pair_are_scored_from_one_place_and_a_prompt_ends_where_the_answer_starts(reader):
    pair = reader(None, DPO())
    assert pair(prompt="Q: ", chosen="the", rejected="b") == "Q:{ the<|close|>} / Q:{ b<|close|>}"
    assert pair(chosen="Q:x", rejected="Q:y") == "Q:{x<|close|>} / Q:{y<|close|>}"
    assert reader(BRIEF, GRPO([len]))(prompt=chat("q"), answer=4) == "u>q;a>"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([], "not a JSON object"),
        ({"question": "a", "reply": "b"}, 'it has "question", "reply", but an example'),
        ({"prompt": "a"}, 'it has "prompt", but'),
        ({"prompt": "a", "completion": 4}, '"completion" must be a string'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "--objective dpo"),
        ({"text": ["a"]}, "must be a string"),
        ({"text": "\ud83d"}, "half of a character"),
        ({"messages": "hello"}, "list of objects"),
        ({"messages": [{"value": "a"}]}, "message 1 has no role"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs text"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}, "valid JSON"),
        ({"messages": chat("a", "b")}, "a model of bytes has none; add --from"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "do not shift"),
        ({"input_ids": [1, 270]}, "the id 270"),
    ],
)
def test_a_bad_record_is_named(record, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        examples_of(encoder_of(), [{"text": "a"}, record])
