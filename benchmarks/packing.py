"""Packing tokens into rows, beside reading the same tokens, and how much of a row is wasted when none is split.

It reads the token workload with no threads. `pack(2048)` pads only the last row. A row of 2,720 tokens holds about ten
documents.
"""

from __future__ import annotations

import statistics
import time
from typing import Any

from benchmarks.comparing import add_method_options, prepare
from benchmarks.contenders import OURS
from benchmarks.figures import make_parser, show, table
from benchmarks.processes import Hosts
from benchmarks.workloads import WORKLOADS

TOKENS = WORKLOADS["tokens"]
ROWS = 32  # in a batch of packed rows, which then has about the tokens of a batch of documents
TEN_DOCUMENTS = 2720  # tokens, on average
READING = "Reading, as values and offsets"
WAYS: dict[str, dict[str, Any] | None] = {
    READING: None,
    "`pack(2048)`": {"length": 2048},
    f"`pack({TEN_DOCUMENTS}, split=False)`": {"length": TEN_DOCUMENTS, "split": False},
}


def _batches(packing: dict[str, Any] | None) -> Any:
    import torch_tfrecord as tfr  # only in its own host

    spec = tfr.VarLen("int64") if packing else tfr.Ragged("int64")
    dataset = tfr.TFRecordDataset(TOKENS.files, {"tokens": spec}, min_after_dequeue=TOKENS.buffer - 1, threads=0)
    return dataset.pack(**packing).batch(ROWS) if packing else dataset.batch(TOKENS.batch_size)


def count(packing: dict[str, Any] | None) -> tuple[int, int]:
    """The tokens of an epoch, and the places that they and any padding take. No token is 0."""
    sizes = [(int(batch["tokens"].count_nonzero()), batch["tokens"].numel()) for batch in _batches(packing)]
    tokens, places = map(sum, zip(*sizes, strict=True))
    return tokens, places


def epochs_a_second(packing: dict[str, Any] | None, seconds: float) -> float:
    batches, epochs, start = _batches(packing), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not epochs:
        batches.set_epoch(epochs)
        for _ in batches:
            pass
        epochs += 1
    return epochs / elapsed


def main() -> None:
    parser = make_parser("benchmarks.packing", __doc__)
    add_method_options(parser)
    options = parser.parse_args()
    with Hosts() as hosts:
        prepare(hosts, TOKENS, index=True)
        counts = {way: hosts.call(OURS, count, packing) for way, packing in WAYS.items()}
        rounds = [
            {way: hosts.call(OURS, epochs_a_second, packing, options.seconds) for way, packing in WAYS.items()}
            for _ in range(options.repeats)
        ]
    rates, rows = {way: statistics.median(figures[way] for figures in rounds) for way in WAYS}, []
    for way, (tokens, places) in counts.items():
        if tokens != counts[READING][0]:
            raise RuntimeError(f"{way}: expected {counts[READING][0]} tokens, found {tokens}.")
        ratio, waste = rates[way] / rates[READING], 1 - tokens / places
        rows.append([way, round(rates[way] * tokens / 1e6), round(ratio, 2), round(100 * waste, 2)])
    show(options, "packing", __doc__, table(["Way", "Million tokens a second", "Ratio to reading", "Padding, %"], rows))


if __name__ == "__main__":
    main()
