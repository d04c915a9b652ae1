"""Shards and indexes that releases wrote. `scan=False` makes sure that the counts come from the indexes."""

import pytest
import torch

import torch_tfrecord as tfr
from tests.index.releases.write import COUNT, FOLDER, sample

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("release", ["1.1.0", "2.0.0"])]


@pytest.mark.parametrize("name", ["plain", "gzip"])
def test_a_releases_shards_open_with_their_specs(release, name):
    dataset = tfr.TFRecordDataset(FOLDER / release / f"{name}-*", scan=False)
    assert len(dataset) == COUNT
    expected = [{key: torch.from_numpy(value) for key, value in sample(n).items()} for n in range(COUNT)]
    torch.testing.assert_close(list(map(dict, dataset)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["table.csv", "packed.csv.bz2"])
def test_a_releases_index_counts_its_table(release, name):
    dataset = tfr.CSVDataset(FOLDER / release / name, scan=False)
    assert len(dataset) == COUNT
    assert [row["half"] for row in dataset] == [n + 0.5 for n in range(COUNT)]
