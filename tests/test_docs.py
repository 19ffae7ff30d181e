"""The `python` blocks of each page run, in order and in one namespace, and print what the page says."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW = {"cluster.md", "models.md", "too-large.md", "train.md", "warm-start.md"}


def blocks(page):
    """Each with the text block that directly follows it, if one does."""
    lines = r"((?:(?!```).*\n)*)```\n"
    return re.findall(rf"^```python\n{lines}(?:\n```text\n{lines})?", page.read_text(encoding="utf-8"), re.M)


NUMBER = r"-?\d[\d,]*\.?\d*(?:e[-+]\d+)?"


def assert_says(printed, shown):
    """Figures agree to 2%. Peak memory is XLA's, and a line's number is that in the whole page."""
    texts = [re.sub(rf"(Peak memory: |peak +|\.py:){NUMBER}", r"\1", text) for text in (printed, shown)]
    assert re.sub(NUMBER, " ", texts[0]).split() == re.sub(NUMBER, " ", texts[1]).split(), printed
    ours, theirs = ([float(x.replace(",", "")) for x in re.findall(NUMBER, text)] for text in texts)
    assert ours == pytest.approx(theirs, rel=0.02), printed


def marks(page):
    return [pytest.mark.slow] * (page.name in SLOW) + [pytest.mark.pytorch] * (page.name == "from-pytorch.md")


@pytest.mark.parametrize("page", [pytest.param(x, id=x.name, marks=marks(x)) for x in PAGES if blocks(x)])
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    if page.name == "from-pytorch.md":
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block, shown in blocks(page):
        exec(compile(block, "train.py", "exec"), namespace)
        printed = capsys.readouterr().out
        if shown:
            assert_says(printed, shown)


def test_the_pictures_are_those_that_the_script_draws():
    folder = ROOT / "docs" / "pictures"
    for name, draw in runpy.run_path(str(folder / "draw.py"))["PICTURES"].items():
        assert (folder / name).read_text(encoding="utf-8") == str(draw())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
