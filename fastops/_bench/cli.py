"""The benchmark's command line."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from . import bias, index, loss, models, norm, report, softmax
from .measure import measure

FAMILIES = {
    "softmax": softmax.cases,
    "norm": norm.cases,
    "bias": bias.cases,
    "index": index.cases,
    "loss": loss.cases,
}
_JSON_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--family", choices=FAMILIES, help="default: all")
    what.add_argument("--models", action="store_true", help="whole training steps, in place of ops")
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


def run(options: argparse.Namespace) -> None:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("fastops bench: --device cuda, but torch finds no GPU")
    for path in filter(None, (options.json, options.chart)):
        if not Path(path).parent.is_dir():
            sys.exit(f"fastops bench: {path}: no such folder")
    if options.models and not all(
        map(importlib.util.find_spec, ("torch_geometric", "transformers"))
    ):
        sys.exit("fastops bench: --models needs `pip install torch-geometric transformers`")
    families = [FAMILIES[options.family]] if options.family else FAMILIES.values()
    sources: Iterable[Any] = [models.cases] if options.models else families
    cases = [
        case
        for source in sources
        for case in source(device)
        if options.match in case.name or options.match == case.group
    ]
    if not cases:
        sys.exit(f"fastops bench: no case matches {options.match!r} on {device}")

    if options.chart:
        from . import chart  # now, so that a missing matplotlib does not cost the run

        if not any(case.group == "core" for case in cases):
            sys.exit("fastops bench: --chart draws core cases, and none is chosen")

    results = []
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        results.append((models.measure if options.models else measure)(case, device))

    machine = report.machine(device)
    record = json.dumps({"format": _JSON_FORMAT, "machine": machine, "results": results}, indent=1)
    if options.json == "-":
        print(record)
    else:
        print(", ".join(f"{key} {item}" for key, item in machine.items()), end="\n\n")
        print(report.table(results))
        if options.json:
            Path(options.json).write_text(record + "\n")
    if options.chart:
        chart.draw(results, str(machine["name"]), options.chart)
