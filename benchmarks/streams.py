"""What `global_batch_size=` costs, in turns with the same chain without it, and how quickly `seek` gets to a step."""

from __future__ import annotations

import statistics

from benchmarks.comparing import Method, linked, prepare
from benchmarks.contenders import OURS
from benchmarks.processes import Hosts
from benchmarks.report import markdown
from benchmarks.studies import in_turns, medians, probe, run_studies
from benchmarks.tiny import sized
from benchmarks.workloads import WORKLOADS

STREAMS, LINKS = sized((64, 16), (4, 2))


def rate(hosts: Hosts, method: Method) -> str:
    """64 streams in one process, to no streams. Whole epochs are timed, with their starts."""
    header = ["Workload", "Records", "Examples a second", "First epoch", "Second epoch", "Peak growth", "Floors"]
    rows = []
    for name, stage in ("raw", ""), ("table", ""), ("tokens", ""), ("gzip", ""), ("tokens", "pack"):
        short = WORKLOADS[name]
        prepare(hosts, short, index=True)
        for workload in linked(short, LINKS), short:
            arguments = [("stream_probes.epochs", workload, stage, streams) for streams in (STREAMS, None)]
            ours, plain = in_turns(hosts, method, *arguments)
            grown = [max(hosts.watch(OURS, probe, *one)[1].growth, 1) for one in arguments]  # a tiny run shows none
            ratios = (statistics.median(a[at] / b[at] for a, b in zip(ours, plain, strict=True)) for at in (0, 1))
            records = workload.records * len(workload.files) // len(short.files)
            title = workload.title.replace("padded", "packed") if stage else workload.title
            figures = f"{medians(ours)[0]:,.0f}", *(f"{ratio:.2f}x" for ratio in ratios), f"{grown[0] / grown[1]:.1f}x"
            rows.append(
                [title, f"{records:,}", *figures, "" if stage else f"{0.5 if workload.gzip else 0.7}x; 2x at most"]
            )
    return markdown(header, rows)


def workers(hosts: Hosts, method: Method) -> str:
    """Two workers, to none, with a `map` that takes 2 ms for each sample."""
    workload, rows = WORKLOADS["tokens"], []
    prepare(hosts, workload, index=True)
    for stage, streams in ("", STREAMS), ("", 1), ("pack", STREAMS):
        arguments = [("stream_probes.slow_map", workload, stage, streams, count) for count in (2, 0)]
        ratio = statistics.median(a / b for a, b in zip(*in_turns(hosts, method, *arguments), strict=True))
        rows.append([f"`map{', pack' if stage else ''}`", str(streams), f"{ratio:.2f}x", "1.6x"])
    return markdown(["Chain", "Streams of the rank", "Rate", "Floor"], rows)


def seek(hosts: Hosts, method: Method) -> str:
    """One of 1,024 ranks on a billion simulated records: the seconds from `seek` to its first batch."""
    hosts.call(OURS, probe, "planning.lay_out")
    rows = []
    for chain in "dataset", "shuffle", "mix":
        runs = [hosts.call(OURS, probe, "stream_probes.seek", chain, STREAMS) for _ in range(method.repeats)]
        rows.append([f"`{chain}`", *(f"{seconds:.2f}" for seconds in medians(runs))])
    return markdown(["Chain", "First step", "Middle", "Last", "`records` of the middle"], rows)


if __name__ == "__main__":
    run_studies("benchmarks.streams", __doc__, rate, workers, seek)
