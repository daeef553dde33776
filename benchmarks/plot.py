"""Draws results of benchmarks.measure: the families or the sweeps as shares of the floor, or the shapes of products."""

import argparse
import math
import re

from matplotlib.figure import Figure

from benchmarks import score
from benchmarks.score import Outcome

COLOURS = {"eager": "#9aa0a6", "inductor": "#e8a33d", "inductor-tuned": "#b8651b", "warpweld": "#1f6feb"}
SWEEPS = {"softmax": "softmax over rows", "layer_norm": "layer norm", "softmax_dim0": "softmax over axis 0"}
DTYPES = {"bf16": "bfloat16", "f32": "float32"}


def draw_families(families: dict[str, list[Outcome]]) -> Figure:
    families = {
        name: members for name, members in families.items() if members[0].floor and "@" not in members[0].name
    }
    present = [c for c in COLOURS if all(c in o.times for members in families.values() for o in members)]
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(present)
    for i, contender in enumerate(present):
        shares = [score.mean(o.floor / o.times[contender] for o in members) for members in families.values()]
        places = [x + (i + 0.5) * width - 0.4 for x in range(len(families))]
        bars = axes.bar(places, shares, width, label=contender, color=COLOURS[contender])
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(families)), list(families))
    axes.set_ylabel("share of the memory floor")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(present), frameon=False)
    return figure


def draw_sweeps(families: dict[str, list[Outcome]]) -> Figure:
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    grid = figure.subplots(len(DTYPES), len(SWEEPS), sharex="col", sharey=True)
    for row, (suffix, dtype) in zip(grid, DTYPES.items(), strict=True):
        row[0].set_ylabel("share of the memory floor")
        for axes, (name, title) in zip(row, SWEEPS.items(), strict=True):
            outcomes = families.get(f"{name}_{suffix}", [])
            for contender, colour in COLOURS.items():
                timed = [o for o in outcomes if o.times.get(contender, math.inf) < math.inf]
                lengths = [int(o.name.partition("@")[2]) for o in timed]
                shares = [o.floor / o.times[contender] for o in timed]
                if timed:
                    style = "D" if contender.startswith("inductor") else ".-"
                    axes.plot(
                        lengths, shares, style, color=colour, label=contender, markersize=4, linewidth=1
                    )
            axes.set_xscale("log", base=2)
            axes.set(title=f"{title}, {dtype}", ylim=(0, 1.1))
            axes.grid(alpha=0.25)
    for axes in grid[-1]:
        axes.set_xlabel("length of the reduced axis")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def draw_products(families: dict[str, list[Outcome]]) -> Figure:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("bare_shapes", "bare", "o"), ("gelu_shapes", "with a bias and GELU", "D")):
        outcomes = families[name]
        multiplications = [math.prod(map(int, re.findall(r"\d+", o.name))) for o in outcomes]
        axes.plot(
            multiplications,
            [o.times["eager"] / o.times["warpweld"] for o in outcomes],
            style,
            label=label,
            markersize=4,
        )
    axes.axhline(1, color=COLOURS["eager"], linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="M x N x K", ylabel="speed-up over eager")
    ticks = [0.9, 1, 1.5, 2, 3, 5, 7]
    axes.set_yticks(ticks, list(map(str, ticks)))
    axes.set_yticks([], minor=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    charts = {"families": draw_families, "sweeps": draw_sweeps, "products": draw_products}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("results", nargs="+")
    parser.add_argument("--out", required=True, help="a .png or .svg file")
    options = parser.parse_args()
    charts[options.chart](score.families(score.read(options.results))).savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
