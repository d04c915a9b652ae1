"""What it adds to a training step of 10 ms when two ranks must agree on where the epoch ends."""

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
from benchmarks.report import markdown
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


def run_rank(rank: int, port: int, files: list[str], repeats: int) -> None:
    torch.set_num_threads(1)
    for name in "__init__", "tell", "takes_step", "close":
        setattr(Agreement, name, _timed(getattr(Agreement, name)))
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    rounds = [{way: epoch(files, *options) for way, options in WAYS.items()} for _ in range(repeats + 1)][1:]
    rows = []
    for way in WAYS:
        step, waiting, agreeing = (statistics.median(figures[way][at] for figures in rounds) for at in range(3))
        ratio = statistics.median(figures[way][0] / figures[WITHOUT][0] for figures in rounds)
        share = f"{agreeing * 1e6:.0f} ({agreeing / STEP_SECONDS:.1%})"
        rows.append([way, share, f"{waiting * 1e6:.0f}", f"{step * 1e3:.2f}", f"{ratio:.3f}x"])
    if rank == 0:
        print(markdown(["", "Agreeing, µs (of 10 ms)", "All of `next()`, µs", "A step, ms", "To the first row"], rows))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreeing", description=__doc__)
    add_method_options(parser)
    repeats = parser.parse_args().repeats
    files = tfr.write_shards(DATA / "agreeing" / "ids", ({"id": number} for number in range(RECORDS)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (port, files, repeats), 2)


if __name__ == "__main__":
    main()
