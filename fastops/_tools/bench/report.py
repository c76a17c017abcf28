"""Formats the benchmark's results as a table, and describes the machine."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from ... import __version__, _cpu
from ..info import device_name
from .measure import COMPILED_SIDES, EAGER_SIDES, Result

_OURS = ("explicit", "compile+fastops", "eager+fastops", "floor")


def machine(device: str) -> dict[str, str | int]:
    return {
        "fastops": __version__,
        "torch": str(torch.__version__),
        "device": device,
        "name": device_name(device),
        "isa": _cpu.ISA,
        "threads": torch.get_num_threads(),
    }


def _sides(us: dict[str, float]) -> tuple[str, str]:
    return EAGER_SIDES if EAGER_SIDES[1] in us else COMPILED_SIDES


def _ratios(us: dict[str, float]) -> dict[str, float]:
    stock, ours = _sides(us)
    ratios = {f"{stock} gain": us[stock] / us[ours]}
    if "explicit" in us:
        ratios["op gain"] = min(us["eager"], us["compile"]) / us["explicit"]
    if "explicit" in us and "floor" in us:
        ratios["op / floor"] = us["explicit"] / us["floor"]
    return ratios


def table(results: Sequence[Result]) -> str:
    """Markdown, with the geometric mean of each group's ratios."""
    variants = list(dict.fromkeys(variant for result in results for variant in result["us"]))
    variants.sort(key=lambda variant: _OURS.index(variant) if variant in _OURS else -1)
    ratios = (
        ["eager gain"] if EAGER_SIDES[1] in variants else ["op gain", "op / floor", "compile gain"]
    )

    def cells(values: dict[str, float], keys: Sequence[str], digits: int) -> list[str]:
        return [f"{values[key]:.{digits}f}" if key in values else "" for key in keys]

    rows = [["case (times in us)", *variants, *ratios, "rule fired"]]
    for group in dict.fromkeys(result["group"] for result in results):
        members = [result for result in results if result["group"] == group]
        found = [_ratios(result["us"]) for result in members]
        for result, its_ratios in zip(members, found, strict=True):
            fired = "yes" if result["kernels"] else "no"
            times = cells(result["us"], variants, 1)
            rows.append([result["name"], *times, *cells(its_ratios, ratios, 2), fired])
        if len(members) > 1:
            shared = [key for key in ratios if all(key in r for r in found)]
            means = {key: statistics.geometric_mean(r[key] for r in found) for key in shared}
            rows.append(
                [
                    f"**{group}, geometric mean**",
                    *[""] * len(variants),
                    *cells(means, ratios, 2),
                    "",
                ]
            )

    if any(result["peak_bytes"] for result in results):
        peaks = {
            r["name"]: [
                str(r["peak_bytes"][variant] >> 20)
                for variant in variants
                if variant in r["peak_bytes"]
            ]
            for r in results
        }
        rows[0].append("peak MiB of each variant")
        for row in rows[1:]:
            row.append(", ".join(peaks.get(row[0], [])))

    return _markdown(rows)


def program_table(results: Sequence[Result]) -> str:
    """Markdown, with stock's figure and then ours for each measure that was taken.

    A speed-up is in brackets where no kernel of ours ran.
    """
    columns: list[tuple[str, str, float, str]] = [
        ("us", "wall ms", 1e3, ".2f"),
        ("device_us", "GPU ms", 1e3, ".2f"),
        ("peak_bytes", "peak MiB", 2**20, ".1f"),
        ("compile_us", "compile s", 1e6, ".0f"),
        ("errors", "error", 1, ".0e"),
    ]
    columns = [column for column in columns if all(result.get(column[0]) for result in results)]
    sides = dict(zip(("stock", "fastops"), _sides(results[0]["us"]), strict=True))
    rows = [["program", "speed-up", *(f"{side}, {c[1]}" for c in columns for side in sides)]]
    for result in results:
        figures: Any = result
        cells = (
            format(figures[key][variant] / unit, style)
            for key, _, unit, style in columns
            for variant in sides.values()
        )
        gain = f"{result['us'][sides['stock']] / result['us'][sides['fastops']]:.2f}"
        rows.append([result["name"], gain if result["kernels"] else f"({gain})", *cells])
    return _markdown(rows)


def _markdown(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        "| " + " | ".join([name.ljust(first), *map(str.rjust, rest, widths)]) + " |"
        for name, *rest in rows
    )
