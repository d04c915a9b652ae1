"""A tensor that is kept holds only its own memory, though it was decoded and sent with many others."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import pooled_bytes
from torch_tfrecord.tensors import transport

FEATURES = {"label": "int64", "image": tfr.Raw("uint8", (3000,)), "tokens": tfr.VarLen("int64")}
WAYS = {"by the dataset": (20, None), "by the loader": (None, 20), "samples": (None, None)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    samples = ({"label": n, "image": bytes(3000), "tokens": np.arange(n % 50)} for n in range(2000))
    return tfr.write_shards(tmp_path_factory.mktemp("kept") / "data", samples)


def bytes_held():
    return tracemalloc.get_traced_memory()[0] + sum(map(len, transport._held)) + pooled_bytes()[0]


@pytest.mark.parametrize(("way", "workers"), [*((way, 0) for way in WAYS), ("by the dataset", 1), ("by the loader", 1)])
def test_what_is_kept_of_some_items_holds_only_itself(files, way, workers):
    dataset_batch, loader_batch = WAYS[way]
    dataset = tfr.TFRecordDataset(files, FEATURES, batch_size=dataset_batch)
    loader = DataLoader(dataset, loader_batch, num_workers=workers)
    tracemalloc.start()
    try:
        earlier, items = set(threading.enumerate()), iter(loader)
        queue_threads = set(threading.enumerate()) - earlier
        every = 25 if dataset_batch or loader_batch else 201
        some = [dict(item) for number, item in enumerate(items) if number % every == 3]
        kept = {name: [item[name] for item in some] for name in reversed(some[0])}
        del some, items
        for thread in queue_threads:  # torch leaves them to end by themselves, and what they free then would be counted
            thread.join(30)
        gc.collect()
        for name in list(kept):
            size, before = sum(tensor.nbytes for tensor in kept[name]), bytes_held()
            assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in kept[name])
            del kept[name]
            assert size - 1000 <= before - bytes_held() <= size * 1.125 + 5000, name
    finally:
        tracemalloc.stop()
