"""How torch_tfrecord's time and memory change with the size and shape of the data, in batch mode."""

from __future__ import annotations

import compileall
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks import measuring
from benchmarks.comparing import Method, compare, describe, open_choices, prepare, tune
from benchmarks.contenders import CONTENDERS, CORES, OURS, Contender, Settings
from benchmarks.floors import FLOORS
from benchmarks.processes import Hosts
from benchmarks.report import markdown
from benchmarks.studies import medians, probe, run_studies
from benchmarks.tiny import sized
from benchmarks.workloads import REPOSITORY, WORKLOADS, Workload, shrunk_if_tiny

DEFAULT, NO_THREADS, TF_DATA = CONTENDERS["default"], CONTENDERS["no-threads"], CONTENDERS["tf.data"]
RAW, TABLE = WORKLOADS["raw"], WORKLOADS["table"]
RAW_TENFOLD = replace(RAW, name="raw-tenfold", title="Ten times the data", records=10 * RAW.records)
SHUFFLED_KEYS = replace(TABLE, name="shuffled-keys", title="A new key order in each record", shuffle_keys=True)
WIDE = replace(TABLE, name="wide", title="1,000 features", floats=sized(333, 20), ints=sized(666, 40))
TWO_OF_WIDE = replace(WIDE, name="two-of-wide", title="2 features of 1,000", wanted=("float_7", "label"))
# Beside its image, a record holds 33 bytes of label, keys and lengths.
SMALL = shrunk_if_tiny(Workload("small", "Records of 100 bytes", "raw", 409_600, (67,)))
MANY = shrunk_if_tiny(Workload("many", "10 million records", "raw", 10_000_384, (8,)))

TIME_IMPORT = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
from torch_tfrecord import TFRecordDataset
print(middle - start, time.perf_counter() - middle)
"""


def memory(hosts: Hosts, method: Method) -> str:
    """A reader's peak memory, less the records in its buffer."""
    rows = []
    for workload, epochs in [(RAW, 1), (RAW, 5), (RAW_TENFOLD, 1)]:
        prepare(hosts, workload, index=True)
        runs = [hosts.watch(OURS, probe, "probes.read_epochs", workload, epochs) for _ in range(method.repeats)]
        growth = max(used.growth for _, used in runs)
        buffered = workload.size / workload.records * workload.buffer
        megabytes = (f"{size / 1e6:.0f}" for size in (growth, buffered, growth - buffered))
        rows.append([f"{workload.records:,}", str(epochs), *megabytes])
    return markdown(["Records", "Epochs", "Peak MB over imports", "The buffer's records", "The rest"], rows)


def size(hosts: Hosts, method: Method) -> str:
    """Time an example on ten times the data."""
    return _against(hosts, method, RAW, RAW_TENFOLD, "an example", lambda workload: 1)


def features(hosts: Hosts, method: Method) -> str:
    """Time a feature with 1,000 features against 40."""
    return _against(hosts, method, TABLE, WIDE, "a feature", lambda workload: len(workload.columns))


def keys(hosts: Hosts, method: Method) -> str:
    """Time an example when the order of keys changes from record to record."""
    return _against(hosts, method, TABLE, SHUFFLED_KEYS, "an example", lambda workload: 1)


def extremes(hosts: Hosts, method: Method) -> str:
    """Tiny records and few features of many, beside tf.data."""
    rows = []
    for workload in (SMALL, TWO_OF_WIDE):
        ours, theirs = compare(hosts, [workload], [DEFAULT, TF_DATA], method)
        rows.append((workload.title, ours.median("rate"), theirs.median("rate"), theirs.settings))
    return _beside_tf_data(rows)


def cores(hosts: Hosts, method: Method) -> str:
    """Examples a second with default options, held to 1, 2, 4 and so on up to all cores."""
    counts = sorted({min(2**power, CORES) for power in range(CORES.bit_length() + 1)})
    held = [hosts if count == CORES else hosts.enter_context(Hosts(count)) for count in counts]
    rows = []
    for workload in map(WORKLOADS.get, sized(FLOORS["default"], ["raw"])):
        prepare(hosts, workload, index=True)
        arguments = OURS, measuring.time_epochs, OURS, workload, DEFAULT.settings, method.seconds
        rates = medians([tuple(each.call(*arguments).rate for each in held) for _ in range(method.repeats)])
        rows.append([workload.title, *(f"{rate:,.0f} ({rate / rates[0]:.1f}x)" for rate in rates)])
    return markdown(["Cores", *map(str, counts)], rows)


def cold(hosts: Hosts, method: Method) -> str:
    """One epoch from a cold page cache, constructor included, beside tf.data."""
    # Large, so that tf.data's tracing is a small part of its epoch.
    workload = RAW_TENFOLD
    prepare(hosts, workload, index=True)

    def epoch(contender: Contender, settings: Settings) -> float:
        return hosts.call(contender.module, measuring.time_cold_epoch, contender.module, workload, settings)

    def best(contender: Contender) -> Settings:
        choices = open_choices(hosts, workload, contender)
        return tune(choices or {}, lambda settings: epoch(contender, settings)) | contender.settings

    ours, theirs = best(DEFAULT), best(TF_DATA)
    rates = [(epoch(DEFAULT, ours), epoch(TF_DATA, theirs)) for _ in range(method.repeats)]
    return _beside_tf_data([(f"Cold cache, {workload.size / 1e9:.1f} GB", *medians(rates), theirs)])


def imports(hosts: Hosts, method: Method) -> str:
    """The time that importing a dataset class adds to importing torch."""
    compileall.compile_dir(REPOSITORY / "torch_tfrecord", quiet=1)  # as pip does, but not for an editable install
    outputs = [subprocess.check_output([sys.executable, "-c", TIME_IMPORT]) for _ in range(method.repeats)]
    seconds = medians([tuple(map(float, output.split())) for output in outputs])
    return markdown(["torch, ms", "torch_tfrecord after it, ms"], [[f"{part * 1e3:,.0f}" for part in seconds]])


def resume(hosts: Hosts, method: Method) -> str:
    """Resuming early against late in an epoch of 10 million records."""
    prepare(hosts, MANY, index=True)
    rows = []
    for share in (0.1, 0.9):
        saved = hosts.call(OURS, probe, "probes.checkpoint", MANY, share)
        runs = [hosts.call(OURS, probe, "probes.time_resume", MANY, *saved) for _ in range(method.repeats)]
        rows.append([f"{share:.0%}", *(f"{part * 1e3:,.0f}" for part in medians(runs))])
    return markdown(["Resumed at", "Constructor, ms", "From there to the first batch, ms"], rows)


def planning(hosts: Hosts, method: Method) -> str:
    """One reader of 8,192, on 100,000 indexed shards and a billion records."""
    hosts.call(OURS, probe, "planning.lay_out")
    runs = [hosts.call(OURS, probe, "planning.read_one_share") for _ in range(method.repeats)]
    return markdown(
        ["Figure", "Value"], ([name, f"{statistics.median(run[name] for run in runs):,.0f}"] for name in runs[0])
    )


def _against(
    hosts: Hosts, method: Method, base: Workload, other: Workload, unit: str, units: Callable[[Workload], int]
) -> str:
    results = compare(hosts, [base, other], [NO_THREADS], method)
    times = [1e9 / result.median("rate") / units(result.workload) for result in results]
    rows = [
        [result.workload.title, f"{time:,.1f}", f"{time / times[0]:.2f}x"]
        for result, time in zip(results, times, strict=True)
    ]
    return markdown(["Workload", f"ns {unit}, with no threads", "To the first"], rows)


def _beside_tf_data(rows: list[tuple[Any, ...]]) -> str:
    return markdown(
        ["Workload", "Examples a second", "tf.data", "To tf.data", "tf.data's settings"],
        (
            [title, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x", describe(settings)]
            for title, ours, theirs, settings in rows
        ),
    )


if __name__ == "__main__":
    studies = memory, size, features, keys, extremes, cores, cold, imports, resume, planning
    run_studies("benchmarks.scaling", __doc__, *studies)
