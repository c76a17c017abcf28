"""The examples of the docstrings, and those of each page in order, as one program."""

import doctest
import inspect
import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

import fastops
from inductor_patterns.rules import RULE_NAMES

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
    assert sorted(rows) == sorted(RULE_NAMES)


@pytest.mark.parametrize("name", fastops.__all__)
def test_help_names_the_arguments_and_errors_and_its_example_runs(name):
    function = getattr(fastops, name)
    described = function.__doc__.partition("Args:")[2].partition("Raises:")
    assert described[2]
    for parameter in inspect.signature(function).parameters.keys() - {"args", "kwargs"}:
        assert re.search(rf"^ +(\w+, )*{parameter}[,:]", described[0], re.MULTILINE), parameter
    names = {"torch": torch, "fastops": fastops}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0
