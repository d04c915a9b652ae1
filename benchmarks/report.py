"""The tables, the chart, and their place in the docs."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.comparing import Result, describe
from benchmarks.contenders import CONTENDERS, CORES, RELEASE
from benchmarks.floors import FLOORS
from benchmarks.packages import version
from benchmarks.workloads import REPOSITORY

PAGE = REPOSITORY / "docs" / "performance.md"
CHART = REPOSITORY / "docs" / "speed.png"
PACKAGES = ["torch", "tensorflow", "tensorflow-cpu", "nvidia-dali-cuda120", "tfx-bsl", "tfrecord"]
COLOURS = {
    "default": "#08306b",
    "drop-in": "#2171b5",
    "no-threads": "#6baed6",
    "loader": "#9ecae1",
    "workers": "#c6dbef",
    "release": "#756bb1",
    "tf.data": "#e8862a",
    "dali": "#6aa32b",
    "tfx-bsl": "#c9a227",
    "tfrecord": "#8c8c8c",
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(results: list[Result]) -> str:
    """Return a row for each workload, with our ratios to the fastest peer and their floors."""
    header = ["Workload", "Examples a second", "Fastest peer", "Batch mode", "Floor"]
    header += ["Torch's DataLoader batches", "Floor"]
    rows = []
    for workload in dict.fromkeys(result.workload for result in results):
        group = {result.contender.name: result for result in results if result.workload == workload}
        peer = _fastest_peer(group.values())
        row = [workload.title, _rounded(group["default"].median("rate")) if "default" in group else ""]
        row.append(f"{peer.contender.title}, {_rounded(peer.median('rate'))}" if peer else "")
        for name, floors in FLOORS.items():
            row.append(f"{group[name].ratio_to(peer):.2f}x" if peer and name in group else "")
            row.append(f"{floors[workload.name]}x" if workload.name in floors else "")
        rows.append(row)
    return markdown(header, rows)


def table(results: list[Result]) -> str:
    header = ["Workload", "Reader", "Examples a second", "Spread", "To tf.data", "CPU µs an example"]
    header += ["Peak MB (over imports)", "First batch, ms", "Settings"]
    rows = []
    for number, result in enumerate(results):
        rate, rates = result.median("rate"), [timing.rate for timing in result.timings]
        baseline, memory = _baseline(results, result), result.memory
        first_of_workload = number == 0 or results[number - 1].workload != result.workload
        rows.append(
            [
                f"**{result.workload.title}**" if first_of_workload else "",
                result.contender.title,
                _rounded(rate),
                f"{(max(rates) - min(rates)) / rate:.0%}" if len(rates) > 1 else "",
                f"{rate / baseline:.2f}x" if baseline else "",
                f"{result.median('cpu') * 1e6:.2f}",
                f"{memory.peak / 1e6:,.0f} (+{memory.growth / 1e6:,.0f})" if memory else "",
                f"{result.median('first_batch') * 1e3:,.0f}" if result.contender.decodes else "",
                describe(result.settings),
            ]
        )
    method = f"Medians of {len(results[0].timings)}; the spread is the range of the rates over their median."
    return f"{markdown(header, rows)}\n\n{method}\n{_machine()}"


def draw_chart(results: list[Result], path: Path) -> None:
    """Draw a panel for each workload, on its own scale. The contender "limit" would dwarf the rest, and is left out."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    shown = [result for result in results if result.contender.decodes]
    workloads = list(dict.fromkeys(result.workload for result in shown))
    names = list(dict.fromkeys(result.contender.name for result in shown))
    # One cell more than there are workloads, for the legend.
    rows = len(workloads) // 2 + 1
    figure = Figure(figsize=(10, 0.4 + 2.2 * rows), layout="constrained")
    figure.suptitle(f"Examples a second on {CORES} cores, and the ratio to the fastest peer")
    panels = figure.subplots(rows, 2).ravel()
    for panel in panels:
        panel.set_axis_off()
    for panel, workload in zip(panels, workloads, strict=False):
        group = [result for result in shown if result.workload == workload]
        rates, peer = [result.median("rate") for result in group], _fastest_peer(group)
        bars = panel.barh(range(len(group)), rates, color=[COLOURS[result.contender.name] for result in group])
        labels = [_label(result, peer) for result in group]
        panel.bar_label(bars, labels, padding=4, fontsize=9)
        panel.set(xlim=(0, 1.7 * max(rates)), ylim=(len(names) - 0.4, -0.6))
        panel.set_title(workload.title, loc="left", fontsize=10, fontweight="bold")
    keys = [Patch(color=COLOURS[name], label=CONTENDERS[name].title) for name in names]
    panels[len(workloads)].legend(handles=keys, loc="center left", frameon=False, fontsize=9)
    figure.savefig(path, dpi=130)


def can_publish() -> bool:
    return PAGE.exists() and all(_marked(name).search(PAGE.read_text()) for name in ("summary", "table"))


def publish(results: list[Result]) -> None:
    results = [result for result in results if result.contender.module != RELEASE]  # the docs state the present
    page = _marked("summary").sub(lambda _: f"\n{summary(results)}\n", PAGE.read_text(), count=1)
    PAGE.write_text(_marked("table").sub(lambda _: f"\n{table(results)}\n", page, count=1))
    draw_chart(results, CHART)


def _marked(name: str) -> re.Pattern[str]:
    return re.compile(f"(?<=<!-- {name} -->).*?(?=<!-- /{name} -->)", re.DOTALL)


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}"


def _fastest_peer(group: Iterable[Result]) -> Result | None:
    peers = (result for result in group if result.contender.is_peer)
    return max(peers, key=lambda peer: peer.median("rate"), default=None)


def _label(result: Result, peer: Result | None) -> str:
    label = _rounded(result.median("rate")) + (f"  {result.ratio_to(peer):.2f}x" if peer else "")
    floor = FLOORS.get(result.contender.name, {}).get(result.workload.name)
    return f"{label} (floor {floor}x)" if floor else label


def _baseline(results: list[Result], result: Result) -> float | None:
    peers = (other for other in results if other.workload == result.workload)
    return next((peer.median("rate") for peer in peers if peer.contender.name == "tf.data"), None)


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES if version(name))
    processor = model[1] if model else platform.machine()
    return f"Machine: {CORES} cores of {processor}, Python {platform.python_version()}, {versions}."
