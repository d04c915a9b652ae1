"""What it adds to a training step of 10 ms when two ranks must agree on where the epoch ends.

The two ranks share a TCP store on loopback. A step is a sleep of 10 ms and an all-reduce, and batches come one at a
time, so that there is news at every step. The figures are those of the slower rank. Whole steps vary by about 2% from
run to run. Nothing is measured across machines, or on more ranks.
"""

from __future__ import annotations

import argparse
import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import torch_tfrecord as tfr
from benchmarks.comparing import add_method_options
from benchmarks.figures import make_parser, show, table
from benchmarks.tiny import sized
from benchmarks.workloads import DATA
from torch_tfrecord.pytorch.agreement import Agreement

STEPS, STEP_SECONDS, BATCH_SIZE = sized(300, 3), 0.010, 32
RECORDS = 2 * STEPS * BATCH_SIZE
WITHOUT = 'Without: `remainder="keep"`, on ranks that happen to be level'
# For each row: `remainder=`, and the id from which the filter drops batches. Rank 1 has the upper half.
WAYS = {
    WITHOUT: ("keep", RECORDS),
    "Both ranks have batches of their own": ("pad", RECORDS),
    "One rank repeats for the whole epoch": ("pad", RECORDS // 2),
}


_agreeing: list[float] = []  # the seconds of each call in which this rank spoke to the others


def _timed(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        try:
            return method(*arguments, **keywords)
        finally:
            _agreeing.append(time.perf_counter() - start)

    return call


def epoch(files: list[str], remainder: str, last: int) -> tuple[float, ...]:
    """Return the slower rank's mean seconds for a step, for the `next` within it, and for agreeing within that."""
    _agreeing.clear()
    batches = tfr.TFRecordDataset(files, remainder=remainder, batch_size=BATCH_SIZE)
    batches = batches.filter(lambda batch: batch["id"][0] < last)
    batches = batches.map(dict)  # a map gives one batch at a time, so the ranks must talk at every step
    loader, gradient = tfr.DataLoader(batches, None), torch.zeros(1)
    dist.barrier()
    for _ in loader:
        time.sleep(STEP_SECONDS)
        dist.all_reduce(gradient)
    stats = loader.stats()
    if stats["batches"] != STEPS:
        raise RuntimeError(f"Expected {STEPS} steps, found {stats['batches']}.")
    seconds = torch.tensor([stats["seconds"], stats["seconds"] * stats["waiting"], sum(_agreeing)]) / STEPS
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return tuple(seconds.tolist())


def run_rank(rank: int, port: int, files: list[str], options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    for name in "__init__", "tell", "takes_step", "close":
        setattr(Agreement, name, _timed(getattr(Agreement, name)))
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    rounds = [{way: epoch(files, *WAYS[way]) for way in WAYS} for _ in range(options.repeats + 1)][1:]
    rows = []
    for way in WAYS:
        step, waiting, agreeing = (statistics.median(figures[way][at] for figures in rounds) for at in range(3))
        ratio = statistics.median(figures[way][0] / figures[WITHOUT][0] for figures in rounds)
        cost = round(agreeing * 1e6), round(100 * agreeing / STEP_SECONDS, 1)
        rows.append([way, *cost, round(waiting * 1e6), round(step * 1e3, 2), round(ratio, 3)])
    if rank == 0:
        header = ["Case", "Agreeing, µs", "Agreeing, % of 10 ms", "All of `next()`, µs", "A step, ms"]
        show(options, "agreeing", __doc__, table([*header, "Ratio to the first row"], rows))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = make_parser("benchmarks.agreeing", __doc__)
    add_method_options(parser)
    options = parser.parse_args()
    files = tfr.write_shards(DATA / "agreeing" / "ids", ({"id": number} for number in range(RECORDS)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (port, files, options), 2)


if __name__ == "__main__":
    main()
