"""`filter` with `keys` and `batched`, what is decoded for it, and what it says when it keeps nothing."""

import io
import itertools
import threading
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.pytorch import cluster
from tests.stages import chains
from tests.support import ids, open_numbered, write_numbered

WAYS = [{"keys": ["id"]}, {"keys": ["id"], "batched": True}]


def is_third(item):
    return item["id"] % 3 == 0


def photographs(folder, broken, count=60, **options):
    """Those of the `broken` numbers are no images."""

    def encoded(number):
        file, pixels = io.BytesIO(), np.random.default_rng(number).integers(256, size=(24, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file, "JPEG")
        return b"no image" if number in broken else file.getvalue()

    files = tfr.write_shards(folder / "a", ({"image": encoded(n), "id": n} for n in range(count)), num_shards=2)
    return tfr.TFRecordDataset(files, {"image": tfr.RandomResizedCrop(8), "id": "int64"}, **options)


@pytest.mark.parametrize("threads", [None, 0, 2])
@pytest.mark.parametrize("way", WAYS)
def test_keys_and_batches_change_no_sample_and_no_state(tmp_path, way, threads):
    options = {"min_after_dequeue": 9, "with_keys": True, "remainder": "mask", "threads": threads}
    dataset = photographs(tmp_path, (), **options)
    dataset.set_epoch(2)
    plain = iter(dataset.filter(is_third))
    expected = list(itertools.islice(plain, 7))
    quick = iter(dataset.filter(is_third, **way))
    quick.load_state_dict(plain.state_dict())
    rest = list(plain)
    for found, wanted in (list(dataset.filter(is_third, **way)), expected + rest), (list(quick), rest):
        assert [list(sample) for sample in found] == [["image", "id", "_key", "_valid"]] * len(wanted)
        assert [sample["_key"] for sample in found] == [sample["_key"] for sample in wanted]
        assert all(torch.equal(a["image"], b["image"]) for a, b in zip(found, wanted, strict=True))


@pytest.mark.parametrize("way", WAYS)
def test_only_records_that_pass_are_decoded(tmp_path, way):
    seen = set()

    def keeps(item):
        seen.add((tuple(item), threading.current_thread()))
        return is_third(item)

    dataset = photographs(tmp_path, {n for n in range(60) if n % 6})
    assert ids(dataset.filter(keeps, **way).filter(lambda item: item["id"] % 2 == 0, **way).batch(4)) == list(
        range(0, 60, 6)
    )
    assert seen == {(("id",), threading.main_thread())}


def test_other_formats_decode_late_too(tmp_path):
    (tmp_path / "a.csv").write_text("id,x\n" + "".join(f"{n},{'oops' if n % 3 else n}\n" for n in range(9)))
    (tmp_path / "b.csv").write_text("x,id\n" + "".join(f"{'oops' if n % 3 else n},{n}\n" for n in range(9, 20)))
    table = tfr.CSVDataset(tmp_path / "*.csv", {"x": "int64", "id": "int64"})
    assert [int(sample["x"]) for sample in table.filter(is_third, keys=["id"])] == list(range(0, 20, 3))
    (tmp_path / "a.bin").write_bytes(bytes(value for n in range(20) for value in (7 if n % 3 else 1, n)))
    records = tfr.FixedLengthDataset(tmp_path / "a.bin", {"flag": tfr.Raw("bool"), "id": tfr.Raw("uint8")})
    assert ids(records.filter(is_third, keys=["id"])) == list(range(0, 20, 3))
    assert records.statistics(["id"])["id"].mean == 9.5


def test_a_bad_record_that_passes_is_an_error_in_its_turn_or_is_skipped(tmp_path):
    seen = []
    with pytest.raises(tfr.DataError, match=r'00001-of-00002, record 3 .*"image"'):
        seen.extend(int(sample["id"]) for sample in photographs(tmp_path, {1, 33}).filter(is_third, keys=["id"]))
    assert seen == list(range(0, 33, 3))

    chain = photographs(tmp_path, {1, 33}, on_error="skip").filter(is_third, keys=["id"])
    with pytest.warns(UserWarning, match="Skipped.*record 3 "):
        assert ids(chain) == [n for n in range(0, 60, 3) if n != 33]
    assert chain.skipped == 1


@pytest.mark.filterwarnings("ignore:Skipped|This reader")
@pytest.mark.parametrize("size", [None, 2])
def test_skipping_goes_on_with_its_count_after_a_resume_and_does_not_judge_by_a_few(tmp_path, size):
    chain = photographs(tmp_path, {7, 20, 33, 40}, on_error="skip")
    chain = chain.filter(lambda sample: int(sample["id"]) in (7, 20, 21, 33, 34, 40), keys=["id"])
    chain = chain.with_epoch_size(size) if size else chain
    chain.set_epoch(0)
    begun, resumed = iter(chain), iter(chain)
    assert int(next(begun)["id"]) == 21
    resumed.load_state_dict(begun.state_dict())
    assert ids(resumed) == [34] and chain.skipped >= (3 if size else 4)


def test_an_error_of_the_function_comes_after_the_samples_before_it(tmp_path):
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(
            int(one["id"]) for one in photographs(tmp_path, ()).filter(lambda s: 1 / (int(s["id"]) - 21), keys=["id"])
        )
    assert seen == list(range(21))


@pytest.mark.parametrize("as_samples", [False, True])
def test_a_batched_function_gets_few_padded_batches_that_it_may_change(tmp_path, as_samples):
    dataset, sizes = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [900]), chains.SPECS), []

    def is_long(batch):
        sizes.append(len(batch["id"].zero_()))
        batch["tokens"].zero_()
        return (batch["tokens_length"] > 3).tolist()

    kept = (dataset.map(lambda sample: sample) if as_samples else dataset).filter(is_long, batched=True)
    assert chains.plain(kept) == [one for one in chains.plain(dataset) if len(one["tokens"]) > 3]
    assert len(sizes) < 10


@pytest.mark.parametrize(
    "result", [lambda ids: True, lambda ids: ids[1:] > 0, lambda ids: ids.nonzero()[:, 0], lambda ids: ids]
)
def test_a_batched_function_must_return_a_mask(tmp_path, result):
    with pytest.raises(TypeError, match="must return as many bools"):
        list(open_numbered(write_numbered(tmp_path, [9])).filter(lambda batch: result(batch["id"]), batched=True))


def test_what_cannot_work_is_refused(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [9]))
    with pytest.raises(ValueError, match='names "label", but the samples have: "id"'):
        dataset.filter(is_third, keys=["label"])
    with pytest.raises(tfr.DataError, match=r'record 0: filter.keys=. names "label"'):
        list(dataset.map(dict).filter(is_third, keys=["label"]))
    with pytest.raises(ValueError, match="Filter, and then batch"):
        dataset.batch(2).filter(is_third, batched=True)
    with pytest.raises(ValueError, match="random numbers"):
        dataset.filter(is_third, batched=True, rng=True)


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(warning.message) for warning in caught if "keeps nothing" in str(warning.message)]


@pytest.mark.parametrize(
    ("ranks", "workers", "streams"), [(1, 0, {}), (1, 3, {}), (2, 0, {}), (1, 0, {"global_batch_size": 4})]
)
@pytest.mark.parametrize("wanted", [{5}, [5]], ids=["a set, in which no tensor is", "a list"])
def test_a_filter_that_keeps_nothing_of_the_whole_dataset_says_so(tmp_path, ranks, workers, streams, wanted):
    files = write_numbered(tmp_path, [40])

    def one_rank(rank):
        chain = open_numbered(files, rank=rank, world_size=ranks, remainder="pad").filter(lambda s: s["id"] in wanted)
        return list(tfr.DataLoader(chain, 2, num_workers=workers, **streams))

    with cluster.shared_store() as (side_by_side, _):
        said = warnings_of(lambda: side_by_side(one_rank, ranks))
    assert len(said) == (ranks if isinstance(wanted, set) else 0)
    assert all("scalars are tensors" in text and "is bytes" in text for text in said)


def _is_cat(sample):
    return sample["id"] == "cat"


def test_it_says_so_in_a_mix_in_real_workers_and_where_it_must_fill_an_epoch(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [40]))
    assert len(warnings_of(lambda: list(tfr.mix([dataset, dataset.filter(_is_cat)])))) == 1
    with pytest.raises(tfr.DataError, match=r"No record gets past filter.*scalars are tensors"):
        list(open_numbered(tmp_path / "part-*", num_epochs=None).filter(_is_cat))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*keeps nothing")
        batches = iter(DataLoader(dataset.filter(_is_cat), num_workers=2, multiprocessing_context="fork"))
        with pytest.raises(UserWarning, match="keeps nothing"):
            list(batches)
        batches._shutdown_workers()


def test_it_says_nothing_of_an_empty_dataset_or_of_the_rest_of_an_epoch(tmp_path):
    chain = open_numbered(write_numbered(tmp_path, [40])).filter(lambda sample: sample["id"] == 0)
    begun, resumed = iter(chain), iter(chain)
    next(begun)
    resumed.load_state_dict(begun.state_dict())
    assert warnings_of(lambda: list(resumed)) == []
    assert len(warnings_of(lambda: list(chain.filter(_is_cat).filter(lambda sample: True)))) == 1
    assert warnings_of(lambda: list(open_numbered(write_numbered(tmp_path, [0])).filter(_is_cat))) == []
