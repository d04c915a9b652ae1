"""What reading costs the program around it, with default options, in turns with release 1.1.0 and its threads.

`serial` measures what more cores cannot share: the shuffle buffer's draws, and the calling thread's work, which is
mostly torch's DataLoader and making and freeing tensors. Larger batches lower that share. The rest of the time goes
mostly to:

    raw      checksums, and three copies that wait for memory
    fixed    the same copies
    table    checksums and finding keys
    tokens   decoding varints, and writing the padded batch
    ragged   finding and decoding many short lists
    csv      parsing numbers
    gzip     ISA-L's inflate

In `readers`, each of the 64 inflates most of the small gzip dataset in order to mix it, so their joint rate is low.
"""

from __future__ import annotations

import statistics
from typing import Any

from benchmarks.comparing import Method, prepare
from benchmarks.contenders import OURS, RELEASE
from benchmarks.figures import Row, table
from benchmarks.processes import Hosts
from benchmarks.studies import medians, probe, run_studies
from benchmarks.workloads import WORKLOADS

HEADER = ["Workload", "Figure", "Value", "Release 1.1.0", "Ours to 1.1.0", "Floor"]


def steps(hosts: Hosts, method: Method) -> list[Row]:
    """What `next()` on `tfr.DataLoader` costs between steps of 5 ms that hold the GIL."""
    floors = {"Mean, µs": "0.25x at most", "Median, µs": "", "Worst, µs": "", "A step, % of its time alone": ""}
    names = "raw", "tokens", "table", "gzip"
    return table(HEADER, [row for name in names for row in _rows(hosts, method, "between_steps", name, floors)])


def maps(hosts: Hosts, method: Method) -> list[Row]:
    """A `map` that touches one of 40 scalars."""
    floors = {"To reach the function, µs a sample": "0.10x at most", "With `batch(256)`, samples a second": ""}
    floors["One by one, samples a second"] = ""
    return table(HEADER, _rows(hosts, method, "map_one_scalar", "table", floors))


def readers(hosts: Hosts, method: Method) -> list[Row]:
    """64 readers in one process, with 10,000 slots between them."""
    return table(HEADER, [row for name in ("raw", "gzip") for row in _crowd(hosts, method, "many_readers", name)])


def mix(hosts: Hosts, method: Method) -> list[Row]:
    """A mix of 200 datasets, with 10,000 slots between them."""
    return table(HEADER, _crowd(hosts, method, "large_mix", "raw"))


def serial(hosts: Hosts, method: Method) -> list[Row]:
    """The CPU time for a batch that more cores cannot share, and the rate that it allows."""
    header = ["Workload", "With no threads, µs", "Taking a built batch, µs", "The buffer's draws, µs"]
    header += ["Serial share, %", "Examples a second, at most"]
    rows = []
    for name in "raw", "table", "tokens", "fixed", "csv", "ragged", "tsv", "gzip":
        workload = WORKLOADS[name]
        prepare(hosts, workload, index=True)
        runs = [hosts.call(OURS, probe, "overhead_probes.serial_time", workload) for _ in range(method.repeats)]
        ours = medians(runs)
        whole, seconds = ours[0], sum(ours[1:])
        row = [workload.title, *(round(part * 1e6) for part in ours), round(100 * seconds / whole, 1)]
        rows.append([*row, round(workload.batch_size / seconds)])
    return table(header, rows)


def _in_turns(hosts: Hosts, method: Method, function: str, name: str) -> list[list[tuple[float, ...]]]:
    """Return our figures from each turn, and those of the release."""
    workload = WORKLOADS[name]
    prepare(hosts, workload, index=True)
    options = {OURS: {}, RELEASE: {"threads": workload.threads}}
    runs: dict[str, list[tuple[float, ...]]] = {OURS: [], RELEASE: []}
    for host in list(runs) * method.repeats:
        runs[host].append(hosts.call(host, probe, f"overhead_probes.{function}", workload, options[host]))
    return list(runs.values())


def _rows(hosts: Hosts, method: Method, function: str, name: str, floors: dict[str, str]) -> list[list[Any]]:
    """Return a row for each figure that `function` gives. `floors` names them, in that order."""
    sides, rows = _in_turns(hosts, method, function, name), []
    for at, (figure, floor) in enumerate(floors.items()):
        ratio = statistics.median(ours[at] / theirs[at] for ours, theirs in zip(*sides, strict=True))
        values = (round(medians(runs)[at], 1) for runs in sides)
        rows.append([WORKLOADS[name].title, figure, *values, round(ratio, 2), floor])
    return rows


def _crowd(hosts: Hosts, method: Method, function: str, name: str) -> list[list[Any]]:
    floors = {"Peak growth, MB": "under 300", "Peak descriptors": "under 150", "Peak threads": ""}
    return _rows(hosts, method, function, name, floors | {"Examples a second": ""})


if __name__ == "__main__":
    run_studies("benchmarks.overheads", __doc__, steps, maps, readers, mix, serial)
