"""What `global_batch_size=` costs, in turns with the same chain without it, and how quickly `seek` gets to a step.

In `rate`, a short epoch is the workload itself, and a long one has each of its 8 shards under 16 names. Each stream
takes about a millisecond to start, which is as long as all the rest of a short, plain epoch. Tokens are packed into
rows of 2,048. With `pack`, as with `filter`, `shuffle` or a mix, each stream runs Python of its own on small chunks.

In `seek`, the global batch is 8,192 and the mix has weights. The floor is 1 s to the first batch.
"""

from __future__ import annotations

import statistics

from benchmarks.comparing import Method, linked, prepare
from benchmarks.contenders import OURS
from benchmarks.figures import Row, table
from benchmarks.processes import Hosts
from benchmarks.studies import in_turns, medians, probe, run_studies
from benchmarks.tiny import sized
from benchmarks.workloads import WORKLOADS

STREAMS, LINKS = sized((64, 16), (4, 2))


def rate(hosts: Hosts, method: Method) -> list[Row]:
    """64 streams in one process, to no streams. Whole epochs are timed, with their starts."""
    header = ["Workload", "Epoch", "Records", "Examples a second", "Ratio of rates, first epoch"]
    header += ["Ratio of rates, second epoch", "Ratio of peak memory growth", "Floors"]
    rows = []
    for name, stage in ("raw", ""), ("table", ""), ("tokens", ""), ("gzip", ""), ("tokens", "pack"):
        short = WORKLOADS[name]
        prepare(hosts, short, index=True)
        for length, workload in ("long", linked(short, LINKS)), ("short", short):
            arguments = [("stream_probes.epochs", workload, stage, streams) for streams in (STREAMS, None)]
            ours, plain = in_turns(hosts, method, *arguments)
            grown = [max(hosts.watch(OURS, probe, *one)[1].growth, 1) for one in arguments]  # a tiny run shows none
            ratios = (statistics.median(a[at] / b[at] for a, b in zip(ours, plain, strict=True)) for at in (0, 1))
            records = workload.records * len(workload.files) // len(short.files)
            title = workload.title.replace("padded", "packed") if stage else workload.title
            figures = round(medians(ours)[0]), *(round(ratio, 2) for ratio in ratios), round(grown[0] / grown[1], 1)
            floors = "" if stage else f"{0.5 if workload.gzip else 0.7}x; 2x at most"
            rows.append([title, length, records, *figures, floors])
    return table(header, rows)


def workers(hosts: Hosts, method: Method) -> list[Row]:
    """Two workers, to none, with a `map` that takes 2 ms for each sample."""
    workload, rows = WORKLOADS["tokens"], []
    prepare(hosts, workload, index=True)
    for stage, streams in ("", STREAMS), ("", 1), ("pack", STREAMS):
        arguments = [("stream_probes.slow_map", workload, stage, streams, count) for count in (2, 0)]
        ratio = statistics.median(a / b for a, b in zip(*in_turns(hosts, method, *arguments), strict=True))
        rows.append([f"`map{', pack' if stage else ''}`", streams, round(ratio, 2), "1.6x"])
    return table(["Chain", "Streams of the rank", "Ratio of rates", "Floor"], rows)


def seek(hosts: Hosts, method: Method) -> list[Row]:
    """One of 1,024 ranks on a billion simulated records: the seconds from `seek` to its first batch."""
    hosts.call(OURS, probe, "planning.lay_out")
    rows = []
    for chain in "dataset", "shuffle", "mix":
        runs = [hosts.call(OURS, probe, "stream_probes.seek", chain, STREAMS) for _ in range(method.repeats)]
        rows.append([f"`{chain}`", *(round(seconds, 2) for seconds in medians(runs))])
    return table(["Chain", "First step, s", "Middle step, s", "Last step, s", "`records` of the middle, s"], rows)


if __name__ == "__main__":
    run_studies("benchmarks.streams", __doc__, rate, workers, seek)
