"""Parses the command line of `python -m fastops bench`, runs the cases and writes the results."""

import argparse
import functools
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import bias, calibration, index, loss, norm, programs, report, softmax
from .case import read_table
from .measure import Result, measure, measure_eager_mode

FAMILIES = {
    module.__name__.rpartition(".")[2]: functools.partial(read_table, module.CASES, module.build)
    for module in (softmax, norm, bias, index, loss)
}
_MODELS = ("models", "bystanders")
_JSON_FORMAT = 1

# The name of each case with its result, or with None if it failed.
Measured = Iterator[tuple[str, Result | None]]


def _positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "suite",
        nargs="?",
        choices=["programs", "calibrate"],
        help="time whole programs, or measure the cost model's table; default: time the operators",
    )
    what.add_argument("--family", choices=FAMILIES, help="default: all")
    what.add_argument("--models", action="store_true", help="the programs that are whole models")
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
    parser.add_argument(
        "--jobs", type=_positive, default=1, metavar="N", help="compile N processes side by side"
    )
    parser.add_argument(
        "--cached", action="store_true", help="reuse Inductor's caches, and report no compile time"
    )
    parser.add_argument(
        "--eager", action="store_true", help="compile nothing, and time `fastops.eager()` instead"
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the core cases; needs matplotlib")


def _device(options: argparse.Namespace) -> str:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("fastops bench: --device cuda, but torch finds no GPU")
    return device


def _chosen(cases: list[Any], options: argparse.Namespace) -> list[Any]:
    cases = [case for case in cases if options.match in case.name or options.match == case.group]
    if not cases:
        sys.exit(f"fastops bench: no case matches {options.match!r} on {_device(options)}")
    if options.chart and not any(case.group == "core" for case in cases):
        sys.exit("fastops bench: --chart draws core cases, and none is chosen")
    return cases


def _measure_ops(options: argparse.Namespace, device: str) -> Measured:
    families = [FAMILIES[options.family]] if options.family else FAMILIES.values()
    cases = _chosen([case for family in families for case in family(device)], options)
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        yield case.name, (measure_eager_mode if options.eager else measure)(case, device)


def _measure_programs(options: argparse.Namespace, device: str) -> Measured:
    if not all(map(importlib.util.find_spec, ("torch_geometric", "transformers"))):
        sys.exit("fastops bench: the programs need `pip install torch-geometric transformers`")
    chosen = [p for p in programs.load().values() if options.suite or p.group in _MODELS]
    names = [program.name for program in _chosen(chosen, options)]
    results = programs.measure(names, device, options.jobs, not options.cached, options.eager)
    return zip(names, results, strict=True)


def _write(record: dict[str, Any], path: str | None) -> None:
    if path and path != "-":
        Path(path).write_text(json.dumps(record, indent=1) + "\n")


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    device = _device(options)
    measure_all = _measure_programs if options.suite or options.models else _measure_ops
    record: Any = {"format": _JSON_FORMAT, "machine": report.machine(device), "results": []}
    for name, result in measure_all(options, device):
        record.setdefault("results" if result else "failed", []).append(result or name)
        _write(record, options.json)  # so that a run that is stopped keeps what it has measured
    return record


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
    if options.eager and options.chart:
        sys.exit("fastops bench: --chart draws the explicit ops, which --eager does not time")
    if options.suite == "calibrate":
        return calibration.run(_device(options), options.match, options.jobs, options.eager)
    if options.chart:
        from . import chart  # now, so that a missing matplotlib does not cost the run

    record = _read(options.read) if options.read else _measure(options)
    if options.json == "-":
        print(json.dumps(record, indent=1))
    else:
        print(", ".join(f"{key} {item}" for key, item in record["machine"].items()), end="\n\n")
        are_programs = any("errors" in result for result in record["results"])
        print((report.program_table if are_programs else report.table)(record["results"]))
        _write(record, options.json)
    if options.chart:
        chart.draw(record["results"], record["machine"]["name"], options.chart)
    if failed := record.get("failed"):
        sys.exit(f"fastops bench: these failed: {'; '.join(failed)}")
