"""Random chains give the same global batches on every layout, from any place, and from a disk or from S3."""

import gzip
import hashlib
import json
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import given, strategies as st

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.pytorch.cluster import run_streams
from tests.stages.chains import SPECS, Step, build, model, write_tokens
from tests.storage.test_remote import bucket, server  # noqa: F401
from torch_tfrecord.cli.main import main
from torch_tfrecord.stages import decoding

RANKS = 1, 2, 3, 4, 6, 12
MOST_STEPS = 9  # of an endless chain


def some(*names):
    return st.builds(Step, st.sampled_from(names), st.integers(1, 40))


@st.composite
def stages(draw, packs):
    steps = draw(st.lists(some("map", "noise", "filter", "flat_map", "shuffle"), max_size=3))
    return [*steps, Step(packs)] if packs else steps


class Case(NamedTuple):
    sizes: list  # of the shards of each of two datasets
    stored: str
    head: str
    options: dict
    before: list  # the stages of each dataset
    after: list
    size: int | None
    loader: dict

    def write(self, folder):
        first = 0
        for name, sizes in zip("ab", self.sizes, strict=True):
            write_tokens(folder, sizes, first, name)
            first += sum(sizes)
        for path in folder.iterdir() if self.stored == "gzip" else ():
            path.write_bytes(gzip.compress(path.read_bytes()))

    def maker(self, folder, **more):
        def make(rank, ranks):
            options = self.options | more | {"rank": rank, "world_size": ranks}
            options |= {"scan": False} if self.stored == "uncounted" else {}
            names = "a" if self.head == "one" else "ab"
            parts = [build(tfr.TFRecordDataset(f"{folder}/{name}-?", SPECS, **options), self.before) for name in names]
            chain = parts[0]
            if self.head != "one":
                chain = tfr.mix(parts) if self.head == "even" else tfr.mix(parts, [2, 1], epoch_size=self.size or 100)
            chain = build(chain, self.after)
            return chain.with_epoch_size(self.size) if self.size else chain

        return make

    @property
    def most_steps(self):
        return MOST_STEPS if self.options.get("num_epochs", 1) is None else None

    def run(self, make, layout, **more):
        return run_streams(make, *layout, **self.loader, **more)


@st.composite
def cases(draw, plain=False):
    sizes = [[*draw(st.lists(st.integers(0, 50), max_size=3)), draw(st.integers(5, 60))] for _ in "ab"]
    head = "one" if plain else draw(st.sampled_from(["one", "one", "even", "weighted"]))
    packs = None if plain else draw(st.sampled_from([None, None, "pack", "best fit"]))
    before = [] if plain else draw(stages(packs))
    after = draw(st.lists(some("map", "noise", *[] if plain else ["shuffle"]), max_size=2))
    size = draw(st.sampled_from([None, None, None, 7, 50, 200]))
    options = {"min_after_dequeue": draw(st.sampled_from([0, 5, 60])), "seed": draw(st.integers(0, 3))}
    options["num_epochs"] = draw(st.sampled_from([1, 1, 2, *[None] * (head == "one")]))
    is_whole = not size and head != "weighted" and options["num_epochs"]
    options["remainder"] = draw(st.sampled_from(["pad", "mask"])) if is_whole and not plain else "pad"
    global_batch_size = draw(st.sampled_from([12, 24]))
    streams = draw(st.sampled_from([1, 2, 3, 4, 6, 12, None]))
    stored = draw(st.sampled_from(["plain", "gzip"] if plain else ["plain", "plain", "gzip", "uncounted"]))
    loader = {"global_batch_size": global_batch_size, "streams": streams, "epoch": draw(st.integers(0, 2))}
    is_even = all(step.name in ("map", "noise", "shuffle") for step in before) and stored != "uncounted"
    if is_even and options["remainder"] == "pad" and options["num_epochs"] and draw(st.integers(0, 3)) == 0:
        size = size and size + global_batch_size
        sizes[0][-1] += global_batch_size
        loader["drop_last"] = draw(st.booleans())
        options["remainder"] = "pad" if loader["drop_last"] else "drop"
    return Case(sizes, stored, head, options, before, after, size, loader)


def layouts(case, ranks=RANKS):
    size = case.loader["global_batch_size"]
    choices = [(count, batch) for count in ranks for batch in range(1, size + 1) if size % (count * batch) == 0]
    return st.tuples(st.sampled_from(choices), st.integers(0, 3)).map(lambda one: (one[0][0], one[1], one[0][1]))


def digests(steps):
    return [hashlib.sha256(json.dumps(step, sort_keys=True).encode()).hexdigest()[:12] for step in steps]


@contextmanager
def written(case):
    """Gives the folder, and the global batches of one process with no workers."""
    with tempfile.TemporaryDirectory() as folder:
        case.write(Path(folder))
        yield folder, case.run(case.maker(folder), (1, 0, 12), steps=case.most_steps).steps


@examples(14)
@given(cases(), st.data())
def test_every_layout_has_the_same_global_batches(case, data):
    with written(case) as (folder, whole):
        for ranks in RANKS:
            make = case.maker(folder, threads=data.draw(st.sampled_from([None, 0, 2])))
            with mock.patch.object(decoding, "MOST_ROWS", data.draw(st.sampled_from([1, 3, 4096]))):
                job = case.run(make, data.draw(layouts(case, [ranks])), steps=case.most_steps)
            assert digests(job.steps) == digests(whole)


@examples(60)
@given(cases(), st.data())
def test_a_resume_and_a_seek_go_on_with_the_same_global_batches_on_any_layout(case, data):
    with written(case) as (folder, whole):
        make, step, state = case.maker(folder), 0, None
        for _ in range(3):
            seek = data.draw(st.none() | st.integers(0, len(whole)))
            step = step if seek is None else seek
            steps = data.draw(st.integers(0, len(whole) - step))
            if steps:
                job = case.run(make, data.draw(layouts(case)), state=state, seek=seek, steps=steps)
                assert digests(job.steps) == digests(whole[step : step + steps])
                step, state = step + steps, data.draw(st.sampled_from([job.states, *job.states]))
            elif not case.most_steps:
                rest = case.run(make, data.draw(layouts(case)), state=state, seek=seek)
                assert digests(rest.steps) == digests(whole[step:])
                return
            else:
                return


@examples(60)
@given(cases(plain=True), st.data())
def test_streams_that_share_a_native_pipeline_give_what_separate_ones_do(case, data):
    with written(case) as (folder, whole):
        make, seek = case.maker(folder), data.draw(st.integers(0, len(whole)))
        steps = case.most_steps and case.most_steps - seek + 1
        together = case.run(make, data.draw(layouts(case)), seek=seek, steps=steps).steps
        with mock.patch("torch_tfrecord.stages.streams.StreamedChain.read_in_lanes", None):
            apart = case.run(make, (1, 0, 12), seek=seek, steps=steps).steps
        assert together == apart
        assert together[: len(whole) - seek] == whole[seek:]


@examples(60)
@given(cases(), st.data())
def test_an_epoch_has_each_item_once_and_records_names_what_a_step_is_made_of(case, data):
    with written(case) as (folder, whole):
        records = range(sum(map(sum, case.sizes[: 1 if case.head == "one" else 2])))
        tokens = Counter(
            token for row in model(records, case.before) for token in row * (case.options["num_epochs"] or 0)
        )
        if case.options["remainder"] == "mask":
            valid = (row["tokens"] for step in whole for row in step if row["_valid"])
            assert Counter(token for row in valid for token in row if token) == tokens
        elif not case.size and case.head != "weighted" and "drop_last" not in case.loader:
            assert Counter(token for step in whole for row in step for token in row["tokens"]) >= tokens

        loader_options = {name: case.loader[name] for name in case.loader.keys() - {"epoch"}}
        loader = tfr.DataLoader(case.maker(folder)(1, 3), 1, **loader_options)
        loader.set_epoch(case.loader["epoch"])
        shards = [(f"{folder}/{name}-{at}", size) for name, own in zip("ab", case.sizes) for at, size in enumerate(own)]  # noqa: B905
        keys = [f"{path}:{number}" for path, size in shards for number in range(size)]
        for step in data.draw(st.sets(st.integers(0, len(whole) - 1), min_size=1, max_size=3)):
            expected = [keys[token // 100] for row in whole[step] for token in row["tokens"] if token]
            assert set(loader.records(step)) == set(expected)
        if not case.most_steps:
            with pytest.raises(IndexError, match=f"ends before step {len(whole)}"):
                loader.records(len(whole))


@pytest.mark.slow
@examples(12)
@given(cases(), st.data())
def test_s3_has_the_global_batches_of_a_disk_with_an_index_or_without(bucket, case, data):  # noqa: F811
    with written(case) as (folder, whole):
        first = case.run(case.maker(folder), data.draw(layouts(case)), steps=1)
        if case.stored != "uncounted" and data.draw(st.booleans()):
            for name in "ab":
                assert not main(["index", f"{folder}/{name}-?"])
            indexed = case.run(case.maker(folder), data.draw(layouts(case)), steps=case.most_steps)
            assert digests(indexed.steps) == digests(whole)
        for path in Path(folder).iterdir():
            bucket.put(f"{Path(folder).name}/{path.name}", path.read_bytes())
        make = case.maker(f"{bucket.url}/{Path(folder).name}", **bucket.options)
        rest = case.run(make, data.draw(layouts(case, [1, 2, 3])), state=first.states[-1], steps=4)
        assert digests(rest.steps) == digests(whole[1:5])
