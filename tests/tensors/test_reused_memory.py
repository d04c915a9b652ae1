"""A large batch's memory is used again, but never while anything can still see it."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from torch_tfrecord.columns import LARGE_BYTES, empty

SHAPE = (4, LARGE_BYTES // 16)
HOLDS = {
    "a row": lambda array: array[1],
    "a view of a view": lambda array: array.T[5:].T.view(np.int32),
    "a tensor's slice": lambda array: torch.from_numpy(array)[2, :7],
    "a storage": lambda array: torch.from_numpy(array).untyped_storage(),
    "a memoryview": lambda array: array[3].data,
}


@pytest.mark.parametrize("hold", HOLDS)
def test_memory_is_used_again_only_when_its_last_view_has_gone(hold):
    other, array = empty(SHAPE, "float32"), empty(SHAPE, "float32")
    address, held = array.ctypes.data, HOLDS[hold](array)
    array[0, 0] = 42
    del array
    meanwhile = empty(SHAPE, "float32")
    assert address not in (meanwhile.ctypes.data, other.ctypes.data)
    del held
    again = empty(SHAPE, "float32")
    assert (again.ctypes.data, again[0, 0]) == (address, 42)


def test_nothing_is_kept_after_the_last_array():
    tracemalloc.start()
    try:
        arrays = [empty(SHAPE, "float32") for _ in range(5)]
        del arrays[1:]
        assert tracemalloc.get_traced_memory()[0] // LARGE_BYTES == 2
        arrays.clear()
        assert tracemalloc.get_traced_memory()[0] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("threads", "workers"), [(0, 0), (2, 0), (0, 1)])
def test_what_is_kept_of_large_batches_stays_as_it_was(tmp_path, threads, workers):
    size = LARGE_BYTES
    (tmp_path / "a").write_bytes(b"".join(bytes([number]) * size for number in range(6)))
    dataset = tfr.FixedLengthDataset(tmp_path / "a", {"x": tfr.Raw("uint8", (size,))}, batch_size=1, threads=threads)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers)
    kept = [batch["x"][0, -2:] for number, batch in enumerate(loader) if number % 2 == 0]
    assert torch.stack(kept).tolist() == [[0, 0], [2, 2], [4, 4]]
