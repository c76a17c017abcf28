"""Parses the command line of `python -m fastops bench`, runs the cases and writes the results."""

import argparse
import functools
import importlib.util
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from . import bias, index, loss, models, norm, report, softmax
from .case import read_table
from .measure import measure

FAMILIES = {
    module.__name__.rpartition(".")[2]: functools.partial(read_table, module.CASES, module.build)
    for module in (softmax, norm, bias, index, loss)
}
_JSON_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--family", choices=FAMILIES, help="default: all")
    what.add_argument("--models", action="store_true", help="whole training steps, in place of ops")
    what.add_argument("--read", metavar="FILE", help="show results that --json wrote, and run none")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument(
        "--match", default="", metavar="TEXT", help="only cases with TEXT in their name or group"
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the results to FILE too; without FILE, print them in place of the table",
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the core cases; needs matplotlib")


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("fastops bench: --device cuda, but torch finds no GPU")
    packages = "torch_geometric", "transformers"
    if options.models and not all(map(importlib.util.find_spec, packages)):
        sys.exit("fastops bench: --models needs `pip install torch-geometric transformers`")
    families = [FAMILIES[options.family]] if options.family else FAMILIES.values()
    sources: Iterable[Any] = [models.cases] if options.models else families
    cases = [case for source in sources for case in source(device)]
    cases = [case for case in cases if options.match in case.name or options.match == case.group]
    if not cases:
        sys.exit(f"fastops bench: no case matches {options.match!r} on {device}")
    if options.chart and not any(case.group == "core" for case in cases):
        sys.exit("fastops bench: --chart draws core cases, and none is chosen")

    results = []
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        results.append((models.measure if options.models else measure)(case, device))
    return {"format": _JSON_FORMAT, "machine": report.machine(device), "results": results}


def _read(path: str) -> dict[str, Any]:
    try:
        record = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        sys.exit(f"fastops bench: {path}: {error}")
    if not isinstance(record, dict) or record.get("format") != _JSON_FORMAT:
        sys.exit(f"fastops bench: {path} holds no results of format {_JSON_FORMAT}")
    return record


def run(options: argparse.Namespace) -> None:
    for path in filter(None, (options.json, options.chart)):
        if not Path(path).parent.is_dir():
            sys.exit(f"fastops bench: {path}: no such folder")
    if options.chart:
        from . import chart  # now, so that a missing matplotlib does not cost the run

    record = _read(options.read) if options.read else _measure(options)
    if options.json == "-":
        print(json.dumps(record, indent=1))
    else:
        print(", ".join(f"{key} {item}" for key, item in record["machine"].items()), end="\n\n")
        print(report.table(record["results"]))
        if options.json:
            Path(options.json).write_text(json.dumps(record, indent=1) + "\n")
    if options.chart:
        chart.draw(record["results"], record["machine"]["name"], options.chart)
