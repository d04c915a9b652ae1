"""The steps in the docstring of `formats/` give a format that the engine can count, shuffle, split and resume."""

import itertools
import textwrap

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import ids, worker_iterator
from torch_tfrecord import formats, records
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.native import core
from torch_tfrecord.pytorch import datasets
from torch_tfrecord.reading.cursor import Framer
from torch_tfrecord.storage import damage
from torch_tfrecord.storage.streams import Opener


def _split_of_the_docstring():
    text, names = formats.__doc__, vars(records) | vars(damage)
    exec(textwrap.dedent(text[text.index("       def split") : text.index("   START and LENGTH")]), names)
    return names["split"]


class ShortFramer(Framer):
    start, split = 0, _split_of_the_docstring()

    def __init__(self, limit):
        self.limit = limit


class ShortFormat(BaseFormat):
    def __init__(self, shards, limit):
        super().__init__(shards, Opener())
        self.features, self.limit = {"id": tfr.Fixed("int64")}, limit

    def framer(self, shard):
        return ShortFramer(self.limit)

    def decode(self, records, request):
        return {"id": np.array([int(text) for text in core.slices(records.data, records.spans)])}


class ShortDataset(tfr.RecordDataset):
    def __init__(self, files, **options):
        options = datasets._checked_options(type(self), options)
        shards = datasets._shards_without_index(files, options)
        self._tfr_init(ShortFormat(shards, datasets.record_limit(options, 255)), options)


@pytest.fixture
def file(tmp_path):
    texts = [b"%d" % number for number in range(150)]
    (tmp_path / "numbers").write_bytes(b"".join(bytes([len(text)]) + text for text in texts))
    return tmp_path / "numbers"


def test_it_is_counted_shuffled_divided_among_workers_and_resumed(file):
    dataset = ShortDataset(file, min_after_dequeue=9)
    dataset.set_epoch(0)
    first, second = (ids(worker_iterator(dataset, worker, 2)) for worker in range(2))
    assert len(dataset) == 150 and sorted(first + second) == list(range(150)) and first != sorted(first)
    iterator = worker_iterator(dataset, 1, 2)
    before = ids(itertools.islice(iterator, 20))
    assert before + ids(worker_iterator(dataset, 1, 2, iterator.state_dict())) == second


def test_a_long_record_and_a_cut_file_are_errors_that_name_the_place(file):
    with pytest.raises(tfr.DataError, match=r"record 100.*max_record_bytes=2"):
        list(ShortDataset(file, max_record_bytes=2))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(tfr.DataError, match=r"record 149.*truncated"):
        list(ShortDataset(file))
