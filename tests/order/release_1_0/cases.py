"""The cases whose orders and states release 1.0.0 has pinned in pins.jsonl.

To make that file again, check out the release, and run this module with that checkout first on the path.
"""

import gzip
import itertools
import json
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import DataLoader, IterableDataset

import torch_tfrecord as tfr
from tests.support import as_worker, example, frame, steps

PINS = Path(__file__).with_name("pins.jsonl")
_SHARDS = (range(40), range(40, 49), range(49, 103))
_DAMAGED = (3, 45, 46, 101)


class Case(NamedTuple):
    data: str
    batched_by: str
    filter: bool
    skip: bool
    ranks: int
    workers: int
    mix: bool

    @property
    def name(self):
        return "-".join(f"{field}={value}" for field, value in self._asdict().items())


DATA = ("counted", "uncounted", "gzip", "csv")
_EITHER = (False, True)
CASES = [
    Case(*values)
    for values in itertools.product(DATA, ("nobody", "dataset", "loader"), _EITHER, _EITHER, (1, 3), (1, 2), _EITHER)
]
# These run under torchdata's loader, with real workers.
LOADER_CASES = [Case(data, "loader", False, False, 3, 2, data == "gzip") for data in DATA]


def _shard(data, numbers, damaged):
    if data == "csv":
        return b"id,n\n" + b"".join(b"x,1\n" if number in damaged else b"%d,1\n" % number for number in numbers)
    frames = [frame(example(number, number % 7)) for number in numbers]
    stored = b"".join(one[:-1] + bytes([one[-1] ^ (n in damaged)]) for n, one in zip(numbers, frames, strict=True))
    return gzip.compress(stored, 0, mtime=0) if data == "gzip" else stored  # level 0 has one size in any zlib


def write(folder):
    for data, skip in itertools.product(DATA, _EITHER):
        for shard, numbers in enumerate(_SHARDS):
            (folder / f"{data}-{skip}-{shard}").write_bytes(_shard(data, numbers, _DAMAGED if skip else ()))


def _passes(sample):
    return sample["id"] % 3 != 1


def dataset(folder, case, rank):
    options = {"rank": rank, "world_size": case.ranks, "seed": 11, "on_error": "skip" if case.skip else "raise"}
    options |= {"filter": _passes if case.filter else None, "batch_size": 5 if case.batched_by == "dataset" else None}
    if case.data == "uncounted":
        options["scan"] = False
    if case.ranks > 1 and (case.filter or case.data == "uncounted"):
        options["epoch_size"] = 80
    kind = tfr.CSVDataset if case.data == "csv" else tfr.TFRecordDataset
    files = str(folder / f"{case.data}-{case.skip}-*")
    made = kind(files, {"id": "int64"}, min_after_dequeue=7, **options)
    if case.mix:
        made = tfr.mix([made, kind(files, {"id": "int64"}, **options)], [2, 1], epoch_size=130, seed=4)
    made.set_epoch(2)
    return made


class _Held(IterableDataset):
    def __init__(self, iterator):
        self.iterator = iterator

    def __iter__(self):
        return self.iterator


def read(folder, case, rank, worker, state=None, stop=None):
    """One reader's steps up to `stop`, and its state after them."""
    made = dataset(folder, case, rank)
    with as_worker(worker, case.workers):
        iterator = iter(made)
        if state is not None:
            iterator.load_state_dict(state)
        items = DataLoader(_Held(iterator), batch_size=4) if case.batched_by == "loader" else iterator
        return steps(itertools.islice(items, stop)), iterator.state_dict()


def read_all(folder, case):
    return [read(folder, case, *reader)[0] for reader in itertools.product(range(case.ranks), range(case.workers))]


def stateful_loader(folder, case):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset(folder, case, 1), batch_size=4, num_workers=case.workers)


def digest(value):
    return zlib.crc32(json.dumps(value).encode())


def _pin(folder, case):
    readers = read_all(folder, case)
    stop = 1 + digest(case.name) % len(readers[-1])
    _, state = read(folder, case, case.ranks - 1, case.workers - 1, stop=stop)
    return {"case": case.name, "order": digest(readers), "stop": stop, "state": state}


def _pin_loader(folder, case):
    loader = stateful_loader(folder, case)
    batches = iter(loader)
    steps(itertools.islice(batches, 3))
    return {"case": f"torchdata-{case.name}", "state": loader.state_dict(), "order": digest(steps(batches))}


if __name__ == "__main__":
    if tfr.__version__ != "1.0.0":
        sys.exit(f"The pins come from 1.0.0, and this is {tfr.__version__}.")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        write(Path(name))
        pins = [_pin(Path(name), case) for case in CASES] + [_pin_loader(Path(name), case) for case in LOADER_CASES]
    PINS.write_text("".join(json.dumps(pin, separators=(",", ":")) + "\n" for pin in pins))
