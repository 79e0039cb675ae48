"""Sums up results. A ratio is a peer's time over kernsmith's, so above 1 kernsmith is faster."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

from benchmarks.harness import Result
from benchmarks.sides import UNTUNED

Results = dict[str, dict[str, Result]]  # By case, and then by side.

BEST = "best peer"
BEST_UNTUNED = "best peer, untuned"


def ratios(sides: dict[str, Result]) -> dict[str, float]:
    """For each peer that has a time, and for the best of them."""
    ours = sides["kernsmith"].seconds
    found = {name: each.seconds / ours for name, each in sides.items() if ours and each.seconds and name != "kernsmith"}
    peers = [ratio for name, ratio in found.items() if name != UNTUNED]
    if peers:
        found[BEST] = min(peers)
        if UNTUNED in found:
            found[BEST_UNTUNED] = found[BEST] / found[UNTUNED]
    return found


def geometric_means(results: Results) -> dict[str, tuple[float, int]]:
    """Each peer's mean ratio, with the number of cases behind it."""
    by_peer: dict[str, list[float]] = {}
    for sides in results.values():
        for peer, ratio in ratios(sides).items():
            by_peer.setdefault(peer, []).append(ratio)
    return {peer: (statistics.geometric_mean(values), len(values)) for peer, values in by_peer.items()}


def cells(case: str, sides: dict[str, Result]) -> list[str]:
    def time(result: Result) -> str:
        if result.seconds is None:
            return "failed"
        tuning = f" ({result.tuning_seconds:.0f} s, {result.trials} trials)" if result.tuning_seconds >= 0.5 else ""
        return f"{result.seconds * 1e6:,.{2 if result.seconds < 1e-4 else 0}f}{tuning}"

    shown = map(ratios(sides).get, _ratios_shown(sides))
    return [case, *map(time, sides.values()), *(f"{ratio:.2f}x" if ratio else "-" for ratio in shown)]


def _ratios_shown(sides: dict[str, Result]) -> dict[str, str]:
    """With their headings."""
    return {BEST: "Against the best"} | ({BEST_UNTUNED: "The same, untuned"} if UNTUNED in sides else {})


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its heading, with names on the left and numbers on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *numbers in (rows[0], ["-" * width for width in widths], *rows[1:]):
        padded = [name.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(numbers, widths[1:], strict=True))]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def table(results: Results, interfaces: Mapping[str, str] = {}) -> str:
    """Markdown, with the worst ratio first. `interfaces` has each case's."""
    first = next(iter(results.values()))
    shown = _ratios_shown(first)
    order = sorted(results, key=lambda case: min(ratios(results[case]).get(ratio, 0) for ratio in shown))
    rows = [["Case", *first, *shown.values()], *(cells(case, results[case]) for case in order)]
    caption = "Microseconds for a call, with the tuning time in brackets. Above 1x, kernsmith is faster."
    lines = [caption, "", markdown(rows), ""]
    for peer, (mean, count) in geometric_means(results).items():
        lines.append(f"Geometric mean against {peer}: {mean:.2f}x, over {count} of {len(results)} cases")
    ways = dict.fromkeys(interfaces.values())
    for way in ways if len(ways) > 1 else ():
        means = geometric_means({case: sides for case, sides in results.items() if interfaces[case] == way})
        figures = [f"{means[peer][0]:.2f}x against {peer}, over {means[peer][1]}" for peer in shown if peer in means]
        lines.append(f"Through {way}: {'; '.join(figures) or 'no times'}")
    for case, sides in results.items():
        lines += [f"{name} failed on {case}: {result.error}" for name, result in sides.items() if result.error]
    return "\n".join(lines)
