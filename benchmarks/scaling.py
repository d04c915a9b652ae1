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
from benchmarks.figures import Row, table
from benchmarks.floors import FLOORS
from benchmarks.processes import Hosts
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


def memory(hosts: Hosts, method: Method) -> list[Row]:
    """A reader's peak memory, less the records in its buffer."""
    rows = []
    for workload, epochs in [(RAW, 1), (RAW, 5), (RAW_TENFOLD, 1)]:
        prepare(hosts, workload, index=True)
        runs = [hosts.watch(OURS, probe, "probes.read_epochs", workload, epochs) for _ in range(method.repeats)]
        growth = max(used.growth for _, used in runs)
        buffered = workload.size / workload.records * workload.buffer
        megabytes = (round(size / 1e6) for size in (growth, buffered, growth - buffered))
        rows.append([workload.records, epochs, *megabytes])
    return table(["Records", "Epochs", "Peak over imports, MB", "The buffer's records, MB", "The rest, MB"], rows)


def size(hosts: Hosts, method: Method) -> list[Row]:
    """Time an example on ten times the data."""
    return _against(hosts, method, RAW, RAW_TENFOLD, "an example", lambda workload: 1)


def features(hosts: Hosts, method: Method) -> list[Row]:
    """Time a feature with 1,000 features against 40."""
    return _against(hosts, method, TABLE, WIDE, "a feature", lambda workload: len(workload.columns))


def keys(hosts: Hosts, method: Method) -> list[Row]:
    """Time an example when the order of keys changes from record to record."""
    return _against(hosts, method, TABLE, SHUFFLED_KEYS, "an example", lambda workload: 1)


def extremes(hosts: Hosts, method: Method) -> list[Row]:
    """Tiny records and few features of many, beside tf.data."""
    rows = []
    for workload in (SMALL, TWO_OF_WIDE):
        ours, theirs = compare(hosts, [workload], [DEFAULT, TF_DATA], method)
        rows.append((workload.title, ours.median("rate"), theirs.median("rate"), theirs.settings))
    return _beside_tf_data(rows)


def cores(hosts: Hosts, method: Method) -> list[Row]:
    """Examples a second with default options, held to 1, 2, 4 and so on up to all cores."""
    counts = sorted({min(2**power, CORES) for power in range(CORES.bit_length() + 1)})
    held = [hosts if count == CORES else hosts.enter_context(Hosts(count)) for count in counts]
    rows = []
    for workload in map(WORKLOADS.get, sized(FLOORS["default"], ["raw"])):
        prepare(hosts, workload, index=True)
        arguments = OURS, measuring.time_epochs, OURS, workload, DEFAULT.settings, method.seconds
        rates = medians([tuple(each.call(*arguments).rate for each in held) for _ in range(method.repeats)])
        for count, rate in zip(counts, rates, strict=True):
            rows.append([workload.title, count, round(rate), round(rate / rates[0], 1)])
    return table(["Workload", "Cores", "Examples a second", "Ratio to one core"], rows)


def cold(hosts: Hosts, method: Method) -> list[Row]:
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


def imports(hosts: Hosts, method: Method) -> list[Row]:
    """The time that importing a dataset class adds to importing torch."""
    compileall.compile_dir(REPOSITORY / "torch_tfrecord", quiet=1)  # as pip does, but not for an editable install
    outputs = [subprocess.check_output([sys.executable, "-c", TIME_IMPORT]) for _ in range(method.repeats)]
    seconds = medians([tuple(map(float, output.split())) for output in outputs])
    return table(["torch, ms", "torch_tfrecord after it, ms"], [[round(part * 1e3) for part in seconds]])


def resume(hosts: Hosts, method: Method) -> list[Row]:
    """Resuming early against late in an epoch of 10 million records."""
    prepare(hosts, MANY, index=True)
    rows = []
    for share in (0.1, 0.9):
        saved = hosts.call(OURS, probe, "probes.checkpoint", MANY, share)
        runs = [hosts.call(OURS, probe, "probes.time_resume", MANY, *saved) for _ in range(method.repeats)]
        rows.append([round(100 * share), *(round(part * 1e3) for part in medians(runs))])
    return table(["Resumed at, %", "Constructor, ms", "From there to the first batch, ms"], rows)


def planning(hosts: Hosts, method: Method) -> list[Row]:
    """One reader of 8,192, on 100,000 indexed shards and a billion records."""
    hosts.call(OURS, probe, "planning.lay_out")
    runs = [hosts.call(OURS, probe, "planning.read_one_share") for _ in range(method.repeats)]
    return table(["Figure", "Value"], ([name, round(statistics.median(run[name] for run in runs))] for name in runs[0]))


def _against(
    hosts: Hosts, method: Method, base: Workload, other: Workload, unit: str, units: Callable[[Workload], int]
) -> list[Row]:
    results = compare(hosts, [base, other], [NO_THREADS], method)
    times = [1e9 / result.median("rate") / units(result.workload) for result in results]
    rows = [
        [result.workload.title, round(time, 1), round(time / times[0], 2)]
        for result, time in zip(results, times, strict=True)
    ]
    return table(["Workload", f"ns {unit}, with no threads", "Ratio to the first"], rows)


def _beside_tf_data(rows: list[tuple[Any, ...]]) -> list[Row]:
    return table(
        ["Workload", "Examples a second", "tf.data, examples a second", "Ratio to tf.data", "tf.data's settings"],
        (
            [title, round(ours), round(theirs), round(ours / theirs, 2), describe(settings)]
            for title, ours, theirs, settings in rows
        ),
    )


if __name__ == "__main__":
    studies = memory, size, features, keys, extremes, cores, cold, imports, resume, planning
    run_studies("benchmarks.scaling", __doc__, *studies)
