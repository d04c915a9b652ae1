"""What `statistics`, `filter` and `split` cost, in turns with plain reading of the same files.

The files are read unshuffled and with no tuning. The rates count stored records, whether they are kept or not. The
ways "batched" and "keys" are `filter` with `batched=True` and with `keys=`, "sample by sample" is `filter` with
neither, and "split" is `split(by=)`.
"""

from __future__ import annotations

import statistics as stats
from dataclasses import replace

from benchmarks import figures
from benchmarks.comparing import Method, linked, prepare
from benchmarks.contenders import OURS
from benchmarks.figures import Row
from benchmarks.processes import Hosts
from benchmarks.studies import in_turns, probe, run_studies
from benchmarks.workloads import WORKLOADS, Workload, shrunk_if_tiny

# Over a million records, so that the sample for quantiles is full, and the counts of most ids have overflowed.
TABLE = shrunk_if_tiny(replace(WORKLOADS["table"], records=2**20))


def table(hosts: Hosts, method: Method) -> list[Row]:
    """A million records of 40 scalars. Each filter keeps half of them."""
    floors = {"statistics": "0.33x", "batched": "0.5x", "batched, keys": "0.5x", "split": "", "sample by sample": ""}
    return _beside_reading(hosts, method, TABLE, floors)


def images(hosts: Hosts, method: Method) -> list[Row]:
    """JPEGs, of which each filter keeps one class in ten."""
    return _beside_reading(hosts, method, WORKLOADS["jpeg"], {"keys": "5x", "batched, keys": "5x", "batched": ""})


def memory(hosts: Hosts, method: Method) -> list[Row]:
    """The peak growth of memory in `statistics`, on those scalars and on ten times as many."""
    prepare(hosts, TABLE, index=True)
    rows = []
    for links in 1, 10:
        _, use = hosts.watch(OURS, probe, "preparing_probes.rate", linked(TABLE, links), "statistics", 0)
        rows.append([TABLE.records * links, round(use.growth / 2**20)])
    return figures.table(["Records", "Peak growth, MiB"], rows)


def _beside_reading(hosts: Hosts, method: Method, workload: Workload, floors: dict[str, str]) -> list[Row]:
    prepare(hosts, workload, index=True)
    floors = {"reading": ""} | floors
    runs = in_turns(hosts, method, *(("preparing_probes.rate", workload, way, method.seconds) for way in floors))
    rows = []
    for (way, floor), rates in zip(floors.items(), runs, strict=True):
        ratio = stats.median(rate / reading for rate, reading in zip(rates, runs[0], strict=True))
        rows.append([way, round(stats.median(rates)), round(ratio, 2), floor])
    return figures.table(["Way", "Records a second", "Ratio to reading", "Floor"], rows)


if __name__ == "__main__":
    run_studies("benchmarks.preparing", __doc__, table, images, memory)
