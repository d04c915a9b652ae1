"""One workload from start to end: write it, tune each peer, check its records, then time all in turns."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import measuring
from benchmarks.contenders import CONTENDERS, CORES, OURS, RELEASE, Contender, Settings
from benchmarks.measuring import Timing
from benchmarks.processes import Hosts, Memory
from benchmarks.tiny import TINY, sized
from benchmarks.workloads import Linked, Workload

# A trial of a peer's settings lasts this share of a measurement.
TRIAL_SHARE = 0.4
# A setting is judged by the best of this many trials, so that a busy moment does not leave a peer with worse settings.
TRIALS = sized(3, 1)
# A setting that has under this share of the best rate so far gets no further trial.
HOPELESS = 0.6
# Up to these sizes a dataset counts its records by itself, and the benchmark charges it for that.
PLAIN_SCAN_LIMIT = 2 * 2**30
COMPRESSED_SCAN_LIMIT = 128 * 2**20


@dataclass
class Result:
    workload: Workload
    contender: Contender
    settings: Settings
    memory: Memory | None
    timings: list[Timing] = field(default_factory=list)

    def median(self, figure: str) -> float:
        return statistics.median(getattr(timing, figure) for timing in self.timings)

    def ratio_to(self, other: Result) -> float:
        """The median, over the turns, of this rate over the other's in the same turn."""
        turns = zip(self.timings, other.timings, strict=True)
        return statistics.median(ours.rate / theirs.rate for ours, theirs in turns)


@dataclass(frozen=True)
class Method:
    """`seconds` is the least time for a measurement. Without `retune`, earlier best settings are reused."""

    repeats: int
    seconds: float
    retune: bool


def add_method_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-r", "--repeats", type=_repeats, default=sized(3, 1))
    parser.add_argument(
        "-s", "--seconds", type=float, default=sized(1.0, 0.01), help="the least time for one measurement"
    )
    parser.add_argument("--retune", action="store_true", help="search again for each reader's best settings")


def compare(hosts: Hosts, workloads: list[Workload], contenders: list[Contender], method: Method) -> list[Result]:
    """A result for each workload and each contender that can read it."""
    entered = [_enter(hosts, workload, contender, method) for workload in workloads for contender in contenders]
    results = [result for result in entered if result]
    # Interleaved, so that a busy moment of the machine slows all contenders alike.
    for _ in range(method.repeats):
        for result in results:
            module, workload = result.contender.module, result.workload
            timing = hosts.call(module, measuring.time_epochs, module, workload, result.settings, method.seconds)
            result.timings.append(timing)
            log(f"{workload.name}: {result.contender.name}: {timing.rate:,.0f} a second")
    return results


def open_choices(hosts: Hosts, workload: Workload, contender: Contender) -> dict[str, list[Any]] | None:
    """The settings to tune, or None if the contender cannot read the workload."""
    choices = hosts.call(contender.module, measuring.choices, contender.module, workload)
    if choices and TINY:  # tuning would take most of the time
        return {name: values[:1] for name, values in choices.items()}
    return choices and {name: values for name, values in choices.items() if name not in contender.settings}


def tune(choices: dict[str, list[Any]], trial: Callable[[Settings], float]) -> Settings:
    """Start from each setting's first value, vary one setting at a time, and keep what is faster."""
    best = {name: values[0] for name, values in choices.items()}
    changes = [{name: value} for name, values in choices.items() for value in values[1:]]
    best_rate = trial(best) if changes else 0
    for change in changes:
        rate = trial(best | change)
        if rate > best_rate:
            best, best_rate = best | change, rate
    return best


def write_index(workload: Workload) -> None:
    command = Path(sysconfig.get_path("scripts"), "torch-tfrecord")
    subprocess.run([command, "index", *workload.files], check=True, stdout=sys.stderr)


def prepare(hosts: Hosts, workload: Workload, index: bool) -> None:
    """Write the workload if it is missing, index it if `index` and it is large, and warm the page cache."""
    if not workload.digest_file.exists():
        log(f"{workload.name}: writing to {workload.folder}")
        hosts.call(CONTENDERS["tf.data"].module, _write, workload)
    large = workload.size > (COMPRESSED_SCAN_LIMIT if workload.gzip else PLAIN_SCAN_LIMIT)
    if index and large and not any(workload.folder.glob("shards/*.index.json")):
        write_index(workload)
    for path in workload.files:
        with open(path, "rb") as file:
            while file.read(2**20):
                pass


def linked(workload: Workload, links: int) -> Linked:
    """Return a prepared workload so many times over, and make its links and their index if they are missing."""
    longer = Linked(**vars(workload), links=links)
    folder = Path(longer.files[0]).parent
    if not any(folder.glob("*.index.json")):
        folder.mkdir(exist_ok=True)
        for link, shard in zip(map(Path, longer.files), workload.files * links, strict=True):
            link.unlink(missing_ok=True)
            link.symlink_to(shard)
        write_index(longer)
    return longer


def describe(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _enter(hosts: Hosts, workload: Workload, contender: Contender, method: Method) -> Result | None:
    """Find the contender's best settings, and check the records it gives with them."""
    module = contender.module
    choices = open_choices(hosts, workload, contender)
    if choices is None:
        return None
    prepare(hosts, workload, index=module in (OURS, RELEASE))
    rates = [0.0]

    def trial(settings: Settings) -> float:
        limits = TRIAL_SHARE * method.seconds, method.seconds
        arguments, rate = (module, workload, settings | contender.settings, *limits), 0.0
        for _ in range(TRIALS):
            rate = max(rate, hosts.call(module, measuring.time_epochs, *arguments).rate)
            if rate < HOPELESS * max(rates):
                break
        rates.append(rate)
        log(f"{workload.name}: {contender.name} tries {describe(settings)}: {rate:,.0f} a second")
        return rate

    saved = workload.folder / f"{contender.name}-{CORES}-cores-batches-of-{workload.batch_size}.json"
    tuned = json.loads(saved.read_text()) if saved.exists() and not method.retune else {}
    if tuned.get("choices") != choices:
        tuned = {"choices": choices, "best": tune(choices, trial)}
        saved.write_text(json.dumps(tuned))
    settings = tuned["best"] | contender.settings
    if not contender.decodes:
        return Result(workload, contender, settings, None)
    digest, memory = hosts.watch(module, measuring.digest_epoch, module, workload, settings)
    digest.check(workload, contender.name)
    return Result(workload, contender, settings, memory)


def _repeats(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of at least 1, found {text!r}")
    return int(text)


def _write(workload: Workload) -> None:
    from benchmarks.writing import write  # It imports TensorFlow, which only its own host may do.

    write(workload)
