"""Files and data sets as records, and the store of their tokens."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
from contextlib import closing

import pytest
from train.helpers import RECORDS, assert_refused, chat, encoder_of, write_lines, write_model, write_tokenizer

from meshloom._train.data import text as text_module
from meshloom._train.data.encoder import Encoder
from meshloom._train.data.files import find_data
from meshloom._train.data.forms import COLUMNS
from meshloom._train.data.store import tokenized

pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

# What a clean-up would change, and what other readers take for the end of a line, a number or a separator.
ODD = 'e\u0301\xa0\ufeff \n\u0301\u2028\u2029\x85 侗 😀 ",;\t '
PAIRS = [{"prompt": ODD, "completion": "007"}, {"prompt": "Q: ", "completion": "null"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in PAIRS)


def table(delimiter):
    writer = csv.DictWriter(file := io.StringIO(), list(PAIRS[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(PAIRS)
    return file.getvalue() + delimiter + "\r\n"


def by_arrow(write, records=PAIRS):
    write(file := io.BytesIO(), pyarrow.Table.from_pylist(records))
    return file.getvalue()


def ipc(new):
    def write(file, rows):
        with new(file, rows.schema) as writer:
            writer.write_table(rows)

    return by_arrow(write)


def as_parquet(records=PAIRS):
    return by_arrow(lambda file, rows: parquet.write_table(rows, file), records)


SAVED = {
    "my data (é).JSONL": LINES.encode(),
    "escaped.json": "\n".join(map(json.dumps, PAIRS)).encode(),
    "joined.ndjson": b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES.encode().splitlines()),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "notepad.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "blanks.jsonl": ("\n" + LINES.replace("\n", " \n\t\n\n")).encode(),
    "array.json": json.dumps(PAIRS, indent=2).encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.json.bz2": bz2.compress(json.dumps(PAIRS).encode()),
    "a.csv.xz": lzma.compress(table(",").encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "excel.csv": table(";").encode("utf-8-sig"),
    "a.tsv": table("\t").encode("utf-16"),
    "a.parquet": as_parquet(),
    "a.parquet.gz": gzip.compress(as_parquet()),
    "stream.arrow": ipc(pyarrow.ipc.new_stream),
    "a.feather": ipc(pyarrow.ipc.new_file),
}


def read(given):
    return [record for _, record in find_data(given, None, COLUMNS).records()]


@pytest.mark.lowest
@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_strings_as_written(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == read(tmp_path) == PAIRS


def test_a_column_does_not_lend_one_tool_the_arguments_of_another(tmp_path):
    records = [{"messages": [{"tool_calls": [{"arguments": {name: 1}}]}]} for name in "ab"]
    (tmp_path / "a.parquet").write_bytes(as_parquet(records))
    assert read(tmp_path) == read(pyarrow.Table.from_pylist(records)) == read({"train": records}) == records


def test_a_data_set_of_hugging_face_is_read_in_memory_or_saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS), test=datasets.Dataset.from_list(PAIRS))
    splits.save_to_disk(tmp_path)
    assert read(tmp_path) == read(splits) == read(splits["train"].to_iterable_dataset()) == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a\u2028b"}\r\n\r\n{"text": "cut\r\n', "line 3 of .*not valid JSON .*column 10"),
        ("a.json", '\n[\n{"text": "a"},\n{"text": }]', "line 4 of .*not valid JSON"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.jsonl", '{"text": "' + "a" * 200 + '"}', "line 1 of .* over the limit of 111"),
        ("a.jsonl", "", "is empty"),
        ("a.csv", 'text\n"a\nb"\nc,d\n', "line 4 of .*2 cells"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3 of .*quotes"),
        ("a.parquet", "text", r"cannot read .*a\.parquet"),
        ("a.jsonl.gz", "text", r"cannot unpack .*a\.jsonl\.gz"),
    ],
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(text_module, "LONGEST_LINE", 111 if "limit" in message else 2**20)
    (tmp_path / name).write_text(content, "utf-8", newline="")
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_a_downloaded_folder_gives_its_training_split_and_a_tree_of_text_all_of_itself(tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [{"step": 1}])
    assert read(tmp_path) == [{"step": 1}]  # And so an error that names its fields.
    for name in ("README.md", "story.txt"):
        (tmp_path / name).write_text("words")
    tree = find_data(tmp_path, None, COLUMNS)
    assert len(tree.texts) == 3 and tree.notes == [f"Read as plain text, as they hold no examples: {log}"]
    train, test = (write_lines(tmp_path / "data" / f"{split}-00000.jsonl", PAIRS) for split in ("train", "test"))
    data = find_data(tmp_path, None, COLUMNS)
    assert (data.examples, data.texts) == ([train], [tmp_path / "story.txt"])
    assert all(str(file) in data.notes[0] for file in (test, log, tmp_path / "README.md"))


def test_tokens_are_reused_until_the_data_the_template_or_the_file_of_them_changes(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file, source, calls = write_lines(tmp_path / "a.jsonl", RECORDS), write_tokenizer(tmp_path / "model"), []
    examples = Encoder.examples
    monkeypatch.setattr(Encoder, "examples", lambda *given: calls.append(1) or examples(*given))

    def ids():
        with closing(tokenized(find_data(file, None, COLUMNS), encoder_of(source))) as store:
            return [example.texts[0].ids.tolist() for example in store], len(calls)

    first, _ = ids()
    assert ids() == (first, 1)
    (kept,) = (tmp_path / "cache" / "meshloom" / "tokens").iterdir()
    kept.write_bytes(b"\1\1" + kept.read_bytes()[2:].replace(b"\0", b"\1", 1))
    assert ids() == (first, 2)
    write_lines(file, RECORDS[::-1])
    assert ids() == (first[::-1], 3)
    write_tokenizer(source, "!" + (source / "chat_template.jinja").read_text())
    assert ids()[0][-1][1:] == first[0]


def test_the_data_command_marks_counts_and_gives_transformers_ids(meshloom, tmp_path):
    source = write_model(tmp_path / "model")
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    file = write_lines(tmp_path / "a.jsonl", [{"messages": chat("[red]\x1b[2J", "the")}, *RECORDS])
    shown = meshloom("data", file, "--from", source, "--context", 28).output
    assert "[red]?[2J<|close|>\n<|open|>assistant\n[[the<|close|>]]\n" in shown
    assert "8 examples of" in shown and "#" * 40 in shown and "lose the end of their answer" in shown
    found = json.loads(meshloom("data", file, "--from", source, "--json").output)
    expected = [tokenizer.apply_chat_template(record["messages"])["input_ids"] for record in RECORDS]
    assert [example["ids"] for example in found["examples"][1:]] == expected
    assert found["scored"] == sum(sum(example["scored"]) for example in found["examples"])
    write_lines(file, [{"chosen": chat("q", "a"), "rejected": chat("q", "b")}, {"text": "a"}])
    assert_refused(meshloom("data", file, "--from", source), "line 2 of", "dpo needs")
