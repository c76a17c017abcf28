"""The Python examples of each page, in order, as one program."""

import logging
import re
import runpy
from pathlib import Path

import pytest

from inductor_patterns import RULES

_ROOT = Path(__file__).parents[1]
_PAGES = [_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md"))]


def _examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(_examples, _PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(_examples(page)))
    with caplog.at_level(logging.NOTSET, "fastops"):  # which restores the level afterwards
        runpy.run_path("example.py")


def test_the_table_has_every_rule():
    opening = (_ROOT / "docs" / "rules.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|", opening, re.MULTILINE)
    assert sorted(rows) == sorted(RULES)
