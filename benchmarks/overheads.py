"""What reading costs the program around it, with default options, in turns with release 1.1.0 and its threads."""

from __future__ import annotations

import statistics

from benchmarks.comparing import Method, prepare
from benchmarks.contenders import OURS, RELEASE
from benchmarks.processes import Hosts
from benchmarks.report import markdown
from benchmarks.studies import medians, probe, run_studies
from benchmarks.workloads import WORKLOADS

HEADER = ["Workload", "Figure", "Ours", "Release 1.1.0", "Ours to 1.1.0", "Floor"]


def steps(hosts: Hosts, method: Method) -> str:
    """What `next()` on `tfr.DataLoader` costs between steps of 5 ms that hold the GIL."""
    floors = {"Mean, µs": "0.25x at most", "Median, µs": "", "Worst, µs": "", "A step, % of its time alone": ""}
    names = "raw", "tokens", "table", "gzip"
    return markdown(HEADER, [row for name in names for row in _rows(hosts, method, "between_steps", name, floors)])


def maps(hosts: Hosts, method: Method) -> str:
    """A `map` that touches one of 40 scalars."""
    floors = {"To reach the function, µs a sample": "0.10x at most", "With `batch(256)`, samples a second": ""}
    floors["One by one, samples a second"] = ""
    return markdown(HEADER, _rows(hosts, method, "map_one_scalar", "table", floors))


def readers(hosts: Hosts, method: Method) -> str:
    """64 readers in one process, with 10,000 slots between them."""
    return markdown(HEADER, [row for name in ("raw", "gzip") for row in _crowd(hosts, method, "many_readers", name)])


def mix(hosts: Hosts, method: Method) -> str:
    """A mix of 200 datasets, with 10,000 slots between them."""
    return markdown(HEADER, _crowd(hosts, method, "large_mix", "raw"))


def serial(hosts: Hosts, method: Method) -> str:
    """The CPU time for a batch that more cores cannot share, and the rate that it allows."""
    header = ["Workload", "With no threads, µs", "Taking a built batch, µs", "The buffer's draws, µs", "Serial share"]
    header += ["Examples a second, at most"]
    rows = []
    for name in "raw", "table", "tokens", "fixed", "csv", "ragged", "tsv", "gzip":
        workload = WORKLOADS[name]
        prepare(hosts, workload, index=True)
        runs = [hosts.call(OURS, probe, "overhead_probes.serial_time", workload) for _ in range(method.repeats)]
        ours = medians(runs)
        whole, seconds = ours[0], sum(ours[1:])
        row = [workload.title, *(f"{part * 1e6:,.0f}" for part in ours), f"{seconds / whole:.1%}"]
        rows.append([*row, f"{workload.batch_size / seconds:,.0f}"])
    return markdown(header, rows)


def _in_turns(hosts: Hosts, method: Method, function: str, name: str) -> list[list[tuple[float, ...]]]:
    """Return our figures from each turn, and those of the release."""
    workload = WORKLOADS[name]
    prepare(hosts, workload, index=True)
    options = {OURS: {}, RELEASE: {"threads": workload.threads}}
    runs: dict[str, list[tuple[float, ...]]] = {OURS: [], RELEASE: []}
    for host in list(runs) * method.repeats:
        runs[host].append(hosts.call(host, probe, f"overhead_probes.{function}", workload, options[host]))
    return list(runs.values())


def _rows(hosts: Hosts, method: Method, function: str, name: str, floors: dict[str, str]) -> list[list[str]]:
    """Return a row for each figure that `function` gives. `floors` names them, in that order."""
    sides, rows = _in_turns(hosts, method, function, name), []
    for at, (figure, floor) in enumerate(floors.items()):
        ratio = statistics.median(ours[at] / theirs[at] for ours, theirs in zip(*sides, strict=True))
        values = (f"{medians(runs)[at]:,.1f}".removesuffix(".0") for runs in sides)
        rows.append(["" if at else WORKLOADS[name].title, figure, *values, f"{ratio:.2f}x", floor])
    return rows


def _crowd(hosts: Hosts, method: Method, function: str, name: str) -> list[list[str]]:
    floors = {"Peak growth, MB": "under 300", "Peak descriptors": "under 150", "Peak threads": ""}
    return _rows(hosts, method, function, name, floors | {"Examples a second": ""})


if __name__ == "__main__":
    run_studies("benchmarks.overheads", __doc__, steps, maps, readers, mix, serial)
