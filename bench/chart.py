"""Draw the README's chart from what `run.py --json` saved."""

import argparse
import json
import statistics
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

TITLES = {
    "float": "float32",
    "wider": "float32, more",
    "aside": "float32, kept aside",
    "int8": "int8",
    "other": "other models",
}
MARKS = {
    "mnn": ("MNN", "o", "#d95f02"),
    "ncnn": ("ncnn", "^", "#1b9e77"),
    "litert": ("LiteRT", "s", "#7b4fa6"),
}
BAR_COLOUR = "#a9cbe8"
TICKS = (0.5, 0.7, 1, 1.5, 2, 3, 4, 6)
"""A lead beyond the last is drawn there."""
INCHES_A_ROW = 0.19
WIDTH_INCHES = 9


def lines_of(rows: list[dict]) -> list[tuple[str, str | None]]:
    """The chart's lines, each a set and a model. The line without a model is the set's heading."""
    models = dict.fromkeys((row["set"], row["model"]) for row in rows)
    ordered = sorted(models, key=lambda line: list(TITLES).index(line[0]))
    return [line for kind, group in groupby(ordered, lambda line: line[0]) for line in ((kind, None), *group)]


def draw_panel(axes, lines: list[tuple[str, str | None]], rows: list[dict]) -> None:
    """The results on one number of threads."""

    def write(place: int, ratio: float, **style) -> None:
        axes.text(1.01, place, f"{ratio:.2f}", va="center", transform=axes.get_yaxis_transform(), **style)

    places = {line: place for place, line in enumerate(lines)}
    rated = [row for row in rows if "ratio" in row]
    for row in rated:
        place = places[row["set"], row["model"]]
        axes.barh(place, min(row["ratio"], TICKS[-1]) - 1, left=1, height=0.75, color=BAR_COLOUR)
        write(place, row["ratio"])
    for kind in {row["set"] for row in rated}:
        mean = statistics.geometric_mean(row["ratio"] for row in rated if row["set"] == kind)
        write(places[kind, None], mean, weight="bold")
    axes.barh(0, 0, left=1, color=BAR_COLOUR, label="the faster of ONNX Runtime and OpenVINO")
    for rival, (label, marker, colour) in MARKS.items():
        ran = [row for row in rows if rival in row["leads"]]
        leads = [min(row["leads"][rival], TICKS[-1]) for row in ran]
        if ran:
            heights = [places[row["set"], row["model"]] for row in ran]
            axes.scatter(leads, heights, 16, colour, marker=marker, label=label, zorder=3, linewidths=0)


def draw(report: dict) -> Figure:
    rows, lines = report["speed"], lines_of(report["speed"])
    thread_counts = sorted({row["threads"] for row in rows})
    lowest = min((lead for row in rows for lead in row["leads"].values()), default=1)
    figure = Figure(figsize=(WIDTH_INCHES, 1.3 + INCHES_A_ROW * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(thread_counts), sharey=True, squeeze=False)[0]
    for axes, threads in zip(panels, thread_counts, strict=True):
        draw_panel(axes, lines, [row for row in rows if row["threads"] == threads])
        axes.set_title("1 thread" if threads == 1 else f"{threads} threads")
        axes.set_xscale("log")
        axes.set_xticks(TICKS, [*(f"{tick:g}" for tick in TICKS[:-1]), f"{TICKS[-1]:g}+"])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlim=(min(lowest, 1) * 0.92, TICKS[-1] * 1.08), ylim=(len(lines) - 0.4, -0.6), axisbelow=True)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", color="#e4e4e4")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    panels[0].set_yticks(range(len(lines)), [model or TITLES[kind] for kind, model in lines], parse_math=False)
    for label, (_, model) in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_weight("normal" if model else "bold")

    machine = report["machine"]
    figure.suptitle(
        f"How many times as fast afe is, on {machine['processor']} ({machine['instruction set']})\n"
        "The numbers are the bars' lengths and, in bold, their geometric means"
    )
    handles, labels = panels[0].get_legend_handles_labels()
    handles, labels = handles[-1:] + handles[:-1], labels[-1:] + labels[:-1]  # The bar comes first.
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("picture", type=Path, help="an .svg or a .png to write")
    args = parser.parse_args(argv)
    if not args.results.is_file():
        parser.error(f"there is no file {args.results}; bench/run.py --json writes one")
    report = json.loads(args.results.read_text())
    if not report["speed"]:
        parser.error(f"{args.results} has no speeds")
    # With a fixed salt and no date, the same results give the same file.
    with matplotlib.rc_context({"font.size": 8.5, "svg.fonttype": "none", "svg.hashsalt": "afe"}):
        draw(report).savefig(args.picture, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
