"""The figures of the comparison with peers, and the table and chart that the performance page makes of them."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from benchmarks import figures
from benchmarks.comparing import Result, describe
from benchmarks.contenders import CONTENDERS, RELEASE
from benchmarks.figures import Row
from benchmarks.floors import FLOORS

PAGE = figures.FILE.with_suffix(".md")
CHART = figures.FILE.with_suffix(".png")
MARKED = re.compile("(?<=<!-- table -->).*?(?=<!-- /table -->)", re.DOTALL)
RATE, RATIO = "Examples a second", "Ratio to the fastest peer"
DEFAULT = CONTENDERS["default"].title
PEERS = [contender.title for contender in CONTENDERS.values() if contender.is_peer]
# What the page calls each workload, in the order of its table.
LABELS = {
    "csv": "CSV of 17 numbers",
    "tsv": "TSV with hashed categories",
    "fixed": "Fixed-length binary records",
    "table": "Records of 40 numbers",
    "tokens": "Padded token sequences",
    "ragged": "Variable-length lists of ids",
    "raw": "Small raw images",
    "gzip": "Small raw images, gzipped",
    "large": "Records of 50 MB",
    "jpeg": "Whole JPEGs",
    "crops": "Random crops of JPEGs",
    "aliased": "Crops without antialiasing",
}


def tabulate(results: list[Result]) -> dict[str, list[Row]]:
    """Return a row for each reader, under the name of each workload."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.workload.name, []).append(result)
    return {name: [_row(result, group) for result in group] for name, group in groups.items()}


def published() -> dict[str, list[Row]]:
    """Return the same from the data file."""
    studies = figures.load()
    return {name: studies[f"readers.{name}"]["figures"] for name in LABELS if f"readers.{name}" in studies}


def summary(workloads: dict[str, list[Row]]) -> str:
    """Return the page's table."""
    lines = []
    for name, rows in workloads.items():
        readers = {row["Reader"]: row for row in rows}
        ours, package = readers.get(DEFAULT, {}), readers.get(CONTENDERS["tfrecord"].title, {})
        peer = max((row for row in rows if row["Reader"] in PEERS), key=lambda row: row[RATE])
        ratio = f"{ours[RATIO]:.2f}x" if ours else None
        lines.append([LABELS[name], ours.get(RATE), f"{peer['Reader']}, {peer[RATE]:,}", ratio, package.get(RATE)])
    header = ["Workload", "torch_tfrecord", "Fastest peer", "Ratio", "`tfrecord`"]
    return figures.markdown(figures.table(header, lines))


def draw_chart(workloads: dict[str, list[Row]], path: Path) -> None:
    """Draw a panel for each workload, on its own scale, with a bar for our defaults and for each peer."""
    from matplotlib.figure import Figure

    columns = min(len(workloads), 3)
    lines = -(-len(workloads) // columns)
    figure = Figure(figsize=(max(3.5 * columns, 7), 0.5 + 1.6 * lines), layout="constrained")
    figure.suptitle("Examples a second (longer is faster; each panel has its own scale)", fontsize=13)
    panels = figure.subplots(lines, columns, squeeze=False).ravel()
    for panel in panels[len(workloads) :]:
        panel.set_axis_off()
    for panel, (name, rows) in zip(panels, workloads.items(), strict=False):
        shown = [row for row in rows if row["Reader"] in (DEFAULT, *PEERS)]
        shown.sort(key=lambda row: (row["Reader"] != DEFAULT, -row[RATE]))
        rates = [row[RATE] for row in shown]
        colours = ["#1f5fa8" if row["Reader"] == DEFAULT else "#b0b0b0" for row in shown]
        bars = panel.barh([row["Reader"].partition(",")[0] for row in shown], rates, color=colours)
        panel.bar_label(bars, [f"{rate:,}" for rate in rates], padding=3)
        panel.set(xlim=(0, 1.5 * max(rates, default=1)), ylim=(len(PEERS) + 0.5, -0.5), xticks=[])
        panel.set_title(LABELS[name], loc="left", fontsize=10, fontweight="bold")
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.savefig(path, dpi=130)


def can_publish() -> bool:
    return PAGE.exists() and bool(MARKED.search(PAGE.read_text(encoding="utf-8")))


def publish(results: list[Result], options: argparse.Namespace) -> None:
    """Replace these workloads in the data file, and make the page's table and chart from all that it holds."""
    results = [result for result in results if result.contender.module != RELEASE]  # the docs state the present
    for name, rows in tabulate(results).items():
        group = [result for result in results if result.workload.name == name]
        packages = ["tensorflow", "tensorflow-cpu", *filter(None, (result.contender.package for result in group))]
        slow = ["--slow-peers"] if options.slow_peers else []
        some = ["-c", *options.contenders] if options.contenders != list(CONTENDERS) else []
        command = figures.command(options, "-w", name, *some, *slow, "--retune")
        figures.save(f"readers.{name}", group[0].workload.title, command, rows, packages)
    redraw()


def redraw() -> None:
    """Make the page's table and chart from the data file."""
    workloads = published()
    page = MARKED.sub(lambda _: f"\n{summary(workloads)}\n", PAGE.read_text(encoding="utf-8"), count=1)
    PAGE.write_text(page, encoding="utf-8")
    draw_chart(workloads, CHART)


def _row(result: Result, group: list[Result]) -> Row:
    rate, rates, memory = result.median("rate"), [timing.rate for timing in result.timings], result.memory
    peers = {other.contender.name: other for other in group if other.contender.is_peer}
    fastest = max(peers.values(), key=lambda peer: peer.median("rate"), default=None)
    return {
        "Reader": result.contender.title,
        RATE: round(float(f"{rate:.3g}")),
        "Spread, %": round(100 * (max(rates) - min(rates)) / rate) if len(rates) > 1 else None,
        RATIO: round(result.ratio_to(fastest), 2) if fastest else None,
        "Floor": FLOORS.get(result.contender.name, {}).get(result.workload.name),
        "Ratio to tf.data": round(rate / peers["tf.data"].median("rate"), 2) if "tf.data" in peers else None,
        "CPU time an example, µs": round(result.median("cpu") * 1e6, 2),
        "Peak memory, MB": round(memory.peak / 1e6) if memory else None,
        "Peak over imports, MB": round(memory.growth / 1e6) if memory else None,
        "First batch, ms": round(result.median("first_batch") * 1e3) if result.contender.decodes else None,
        "Settings": describe(result.settings) or None,
    }
