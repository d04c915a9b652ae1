"""What the tests of this folder share."""

import os
import warnings
from contextlib import contextmanager

from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import frame


def payloads(count, first=0, size=8):
    return [(b"%d" % number).rjust(size, b".") for number in range(first, first + count)]


def frames(records):
    return b"".join(map(frame, records))


def flipped(data, byte, bit=0):
    data = bytearray(data)
    data[byte] ^= 1 << bit
    return bytes(data)


def rot(path, data):
    """Change a file as a failing disk does, which leaves its time as it was."""
    before = os.stat(path)
    with open(path, "wb") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def opened(files, **options):
    return tfr.TFRecordDataset(files, parse=False, **options)


def read(dataset):
    return [sample["record"] for sample in dataset]


def load(dataset, workers, context="fork", **options):
    """Workers are stopped at once after an error: left to the garbage collector, each takes five seconds."""
    loader = DataLoader(
        dataset, None, num_workers=workers, multiprocessing_context=context if workers else None, **options
    )
    items = iter(loader)
    try:
        return list(items)
    finally:
        if workers:
            items._shutdown_workers()


def until_error(items):
    """Return the items that came before a DataError, and the error."""
    seen = []
    try:
        for item in items:
            seen.append(item if isinstance(item, bytes) else item["record"])
    except tfr.DataError as error:
        return seen, error
    raise AssertionError(f"no error, after {len(seen)} records")


@contextmanager
def no_warning():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield
