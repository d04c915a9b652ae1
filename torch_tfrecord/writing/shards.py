"""`write_shards`: from the samples, tables or dataset that a user holds to a series of shards.

A series is the shards `<prefix>-00000-of-0000N` with their index, `<prefix>.index.json`. `Series` divides records among
them, and puts them in the place of an earlier series. `reshard` and the converters write through it too.
"""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, Self

import numpy as np

from torch_tfrecord.errors import quote_some, require_int
from torch_tfrecord.features import Feature, Features, as_features
from torch_tfrecord.index.files import Index, Listing, dump_index
from torch_tfrecord.native import core
from torch_tfrecord.records import Records, new_table
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, Path
from torch_tfrecord.storage.stores import public
from torch_tfrecord.storage.streams import WINDOW_BITS, compression_name
from torch_tfrecord.threads import Promised, ThreadPool
from torch_tfrecord.writing import writer
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.tables import NullsAndEmpties, UnevenLists, UnevenTooLate, is_table, table_parts
from torch_tfrecord.writing.values import ExampleBuilder, as_value, is_writable
from torch_tfrecord.writing.writer import WRITE_BYTES, FrameWriter, PendingFile

SHARD_BYTES = 256 * 2**20  # of records before compression, unless the user says how to divide them


def write_shards(
    prefix: Path,
    samples: Iterable[Any],
    *,
    num_shards: int | None = None,
    records_per_shard: int | None = None,
    features: Mapping[str, Any] | None = None,
    compression: str | None = None,
    threads: int = 0,
    batched: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> list[str]:
    """Write samples as TFRecord shards with an index, and return the shards' paths.

    The index keeps each feature's spec, so values come back from `TFRecordDataset` with their dtypes and shapes. A
    value that cannot be stored is a `FeatureError`. Earlier shards of the same prefix are replaced once the new ones
    are whole, and stay as they were after an error.

    Args:
        prefix: A path or an fsspec URL. The shards are `<prefix>-00000-of-0000N`, and the index is
            `<prefix>.index.json`. Folders are made as needed.
        samples: An iterable of dicts, protobuf messages or bytes, which is read once. Nested dicts get names joined by
            `/`. It may also be one of our datasets, a pandas or Arrow table, or an iterable of tables.
        num_shards: Write so many shards, whose counts differ by one at most. Samples with no `len()` are counted
            through a temporary file.
        records_per_shard: Put so many records in each shard but the last. With neither this nor `num_shards`, a shard
            holds about 256 MiB of records.
        features: Specs for some or all of the names. Each of those features is stored so that its spec reads it back.
            The specs of the others follow from their values.
        compression: `"gzip"`, `"zlib"` or None. The shards' names get no suffix.
        threads: How many threads compress, and encode images as PNG. They never change the bytes.
        batched: Each dict holds columns: arrays, tensors or lists with a value for each row.
        storage_options: Passed to fsspec, for a URL.

    Examples:
        >>> samples = ({"image": np.full((3, 8, 8), n, np.uint8), "label": n} for n in range(5))
        >>> tfr.write_shards("out/train", samples, records_per_shard=3)
        ['out/train-00000-of-00002', 'out/train-00001-of-00002']
        >>> next(iter(tfr.TFRecordDataset("out/train-*")))["image"].shape
        torch.Size([3, 8, 8])
    """
    series = Series(prefix, num_shards, records_per_shard, compression, storage_options)
    declared = {} if features is None else as_features(features)
    require_int("threads", threads, 0)
    if isinstance(samples, Mapping) and not batched:
        raise TypeError("samples is one dict. Pass an iterable of dicts, or batched=True if it holds columns.")
    _refuse_rank_share(samples)
    if not batched and _makes_batches(samples):
        raise ValueError(
            "The samples are batches, so each batch would become one record. Leave out the batching (for a DataLoader, "
            "pass batch_size=None), or pass batched=True. If that is meant, write dataset.batch(n).map(dict)."
        )
    uneven = UnevenLists(declared)
    while True:
        specs_before = len(uneven.specs)
        try:
            return _write(series, samples, declared, uneven, threads, batched)
        except UnevenTooLate:
            # A table or a list of tables can be written again from its start, with the spec that `uneven` has found.
            tables = samples if isinstance(samples, list | tuple) else [samples]
            if len(uneven.specs) == specs_before or not all(map(is_table, tables)):
                raise


def _write(
    series: Series, samples: Any, declared: Features, uneven: UnevenLists, threads: int, batched: bool
) -> list[str]:
    with series, closing(ThreadPool(threads)) as pool:
        items = iter([samples] if is_table(samples) or isinstance(samples, Mapping) else samples)
        first = list(itertools.islice(items, 1))
        items = itertools.chain(first, items)
        items_are_tables = batched or any(map(is_table, first))
        records: Iterator[Any]
        if items_are_tables:
            encoder = Encoder(declared, pool)
            records = itertools.chain.from_iterable(_encode_tables(encoder, items, NullsAndEmpties(declared), uneven))
        else:
            kept = _specs_of_dataset(samples, first[0]) if first else {}
            encoder = Encoder(kept | declared, pool)
            records = map(encoder.encode, items)
        if threads and encoder.encodes_images:
            records = pool.in_order(records)
        len_is_count = is_table(samples) or not items_are_tables
        return series.write(records, lambda: _length(samples) if len_is_count else None, encoder.features, pool)


def _encode_tables(
    encoder: Encoder, tables: Iterator[Any], nulls: NullsAndEmpties, uneven: UnevenLists
) -> Iterator[Iterable[Promised]]:
    """Yield the records of the tables' rows, some at a time."""
    for table in tables:
        for part in map(nulls.fill, table_parts(table)):
            yield from encoder.encode_table(part, uneven.specs_for(part))


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:
        return None


class Series:
    """Writes a series, which replaces an earlier one of the same prefix only when it is complete.

    The constructor checks the arguments, which are those of `write_shards`, and changes no file. Call `write` inside
    `with series:`, which makes a hidden folder beside the prefix and removes it again. The new shards grow there as
    "0", "1" and so on, and the earlier series waits in its "old" folder while they take their names.
    """

    def __init__(
        self,
        prefix: Path,
        num_shards: int | None,
        records_per_shard: int | None,
        compression: str | None,
        storage_options: dict[str, Any] | None,
    ) -> None:
        prefix = writer.with_slashes(prefix)
        self._given_prefix = os.path.expanduser(prefix.removeprefix("file://"))  # the paths that we return start so
        self._base = os.path.basename(self._given_prefix)
        self.store, self._prefix = writer.open_output(prefix, storage_options)
        self.folder, self.index = os.path.dirname(self._prefix), self._prefix + INDEX_SUFFIX
        if not self._base or self._base.startswith(".") or not self.folder:
            shown = public(self._given_prefix)
            raise ValueError(f'prefix must end with a name for the shards, such as "data/train", not {shown!r}.')
        for name, value in ("num_shards", num_shards), ("records_per_shard", records_per_shard):
            if value is not None:
                require_int(name, value, 1)
        if num_shards and records_per_shard:
            raise ValueError("Give num_shards= or records_per_shard=, not both.")
        self._num_shards, self._records_per_shard = num_shards, records_per_shard
        self._compression = compression_name(compression, WINDOW_BITS) or "none"
        self._hidden_folder = writer.hidden_beside(self._prefix)
        self._old_folder = posixpath.join(self._hidden_folder, "old")
        self._holds_old_series = False  # while it does, the hidden folder must not be removed

    def __enter__(self) -> Self:
        try:
            writer.make_folder(self.store, self._old_folder)
        except BaseException:
            self._remove_hidden_folder()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._holds_old_series:
            self._remove_hidden_folder()
        with suppress(OSError):
            if error_type is None and (leftovers := writer.leftovers_beside(self.store, self._prefix)):
                cause = f"Leftovers from writing these shards still take up space: {quote_some(leftovers, 3)}."
                warnings.warn(f"{cause} Delete them, unless another writer is at work.", stacklevel=3)

    def old_shards(self) -> list[str]:
        """Return the base names of the shards in `folder` that this series will replace, whatever their number."""
        pattern = re.escape(self._base) + r"-\d{5,}-of-\d{5,}"
        return [base for base in writer.list_folder(self.store, self.folder) if re.fullmatch(pattern, base)]

    @property
    def temporary_folder(self) -> str | None:
        """Where temporary files go. The system's own folder (None) is often small, or held in memory."""
        return None if self.store.remote else self._hidden_folder

    def write(
        self,
        records: Iterator[bytes],
        count: Callable[[], int | None],
        features: Callable[[], Features | None],
        pool: ThreadPool,
        class_names: dict[str, list[str]] | None = None,
    ) -> list[str]:
        """Write the shards and their index, and return the shards' paths.

        `count` gives the number of records, if that is known, and is called once the first has been read. `features`
        gives the specs for the index, and is called after the last record.
        """
        listings = list(self._write_hidden_shards(records, count, pool))
        for number, listing in enumerate(listings):
            listing.name = f"{self._base}-{number:05}-of-{len(listings):05}"
        index = Index(listings, features(), class_names=class_names)
        self._replace_old_series([listing.name for listing in listings], dump_index(index))
        return [self._given_prefix.removesuffix(self._base) + listing.name for listing in listings]

    def _write_hidden_shards(
        self, records: Iterator[bytes], count: Callable[[], int | None], pool: ThreadPool
    ) -> Iterator[Listing]:
        """Write every shard in the hidden folder, and yield what the index will say of each."""
        first = list(itertools.islice(records, 1))
        if not self._num_shards:
            max_records = self._records_per_shard or sys.maxsize
            max_bytes = sys.maxsize if self._records_per_shard else SHARD_BYTES
            for number in itertools.count():
                yield self._write_shard(number, itertools.chain(first, records), pool, max_records, max_bytes)
                first = list(itertools.islice(records, 1))  # another shard is begun only if there is a record for it
                if not first:
                    return
        elif (total := count()) is not None or self._num_shards == 1:
            yield from self._divide_evenly(itertools.chain(first, records), total or 0, self._num_shards, pool)
        else:
            with closing(TemporaryRecords(self.temporary_folder)) as counted:
                counted.extend(itertools.chain(first, records))
                yield from self._divide_evenly(iter(counted), counted.count, self._num_shards, pool)

    def _divide_evenly(self, records: Iterator[bytes], total: int, shards: int, pool: ThreadPool) -> Iterator[Listing]:
        """Write shards whose counts differ by one at most. The last takes the rest, so a wrong total loses nothing."""
        for number in range(shards - 1):
            yield self._write_shard(number, records, pool, total // shards + (number < total % shards))
        yield self._write_shard(shards - 1, records, pool)

    def _write_shard(
        self,
        number: int,
        records: Iterator[bytes],
        pool: ThreadPool,
        max_records: int = sys.maxsize,
        max_bytes: int = sys.maxsize,
    ) -> Listing:
        """Write one shard in the hidden folder. Its listing has no name yet, since that holds the number of shards."""
        file = PendingFile(self.store, self._prefix, posixpath.join(self._hidden_folder, str(number)))
        frames = FrameWriter(file, self._compression, pool)
        try:
            frames.write(records, max_records, max_bytes)
            frames.finish()
            file.close()
        except BaseException:
            file.discard()
            raise
        sparse = frames.offsets
        offsets = sparse.offsets() if self._compression == "none" else None
        return Listing("", file.size, sparse.count, self._compression, file.tail.hex(), sparse.stride, offsets)

    def _replace_old_series(self, names: list[str], index: bytes) -> None:
        """Move the old shards into the hidden folder, and the new ones out of it to `names`.

        An error undoes the moves. If that fails too, the old shards stay in the hidden folder, which is then kept.

        Moving many files is not atomic. While it lasts, the index is marked as unfinished, so that datasets refuse the
        series. The old shards all leave before the first new one comes, so the two are never mixed.
        """
        store, folder, hidden, join = self.store, self.folder, self._hidden_folder, posixpath.join
        unfinished = dump_index(Index([], None, {"prefix": self._base, "folder": os.path.basename(hidden)}))
        leaving = [(join(folder, name), join(self._old_folder, name)) for name in self.old_shards()]
        coming: list[tuple[str, str]] = []
        saved_index = join(self._old_folder, os.path.basename(self.index))
        if old_index := store.entry(self.index):
            self._write_index(saved_index, store.read_all(self.index, 0, old_index.size))
        try:
            self._holds_old_series = True
            self._write_index(self.index, unfinished)
            writer.move(store, leaving)
            coming = [(join(hidden, str(number)), join(folder, name)) for number, name in enumerate(names)]
            writer.move(store, coming)
            writer.sync_folder(store, folder)
            self._write_index(self.index, index)
        except BaseException:
            with suppress(OSError):  # the new index may be in place, though its write seemed to fail
                self._write_index(self.index, unfinished)
            for _, name in coming:
                writer.remove(store, name)
            stayed = {join(folder, name) for name in writer.list_folder(store, folder)}
            writer.move(store, [(saved, name) for name, saved in leaving if name not in stayed])
            if old_index:
                writer.move(store, [(saved_index, self.index)])
            else:
                writer.remove(store, self.index)
            self._holds_old_series = False
            raise
        self._holds_old_series = False

    def _write_index(self, name: str, data: bytes) -> None:
        PendingFile(self.store, name, posixpath.join(self._hidden_folder, "index")).write_whole(data)

    def _remove_hidden_folder(self) -> None:
        with suppress(Exception):  # the next write warns of what stays
            writer.remove(self.store, self._hidden_folder)


class TemporaryRecords:
    """Records in a temporary file, which is written and then read once: to count them, or to shuffle them.

    The file has no name, so not even a kill leaves it behind. It holds groups of TFRecord frames, each after two
    int64s: the group's size in bytes and its number of records.
    """

    def __init__(self, folder: str | None) -> None:
        self.count = 0
        self._folder = folder or tempfile.gettempdir()
        # A shuffle has many open at once, and from Python 3.14 on the default buffer is 128 KiB.
        self._file = tempfile.TemporaryFile(buffering=8192, dir=self._folder)  # noqa: SIM115

    def extend(self, records: Iterator[bytes]) -> None:
        while True:
            frames, offsets = core.frame(records, sys.maxsize, WRITE_BYTES)
            if not frames:
                return
            count = len(offsets) // 8  # they are the bytes of int64s
            self.count += count
            try:
                self._file.write(np.array([len(frames), count], np.int64).tobytes() + frames)
                self._file.flush()
            except OSError as error:
                error.filename = self._folder
                raise

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        left = self.count
        while left:
            size, count = np.frombuffer(self._file.read(16), np.int64).tolist()
            records = Records(np.frombuffer(self._file.read(size), np.uint8), new_table(count))
            if core.split_tfrecords(records.data, records.table, size, True)[:2] != (count, size):
                raise OSError(f"A temporary file in {self._folder} came back damaged. Check that disk.")
            left -= count
            yield from core.slices(records.data, records.spans)
        self.close()

    def close(self) -> None:
        self._file.close()


# One of our datasets knows things that its samples do not show. Its class cannot be imported without torch, so the
# functions below recognise it, and torch's loaders, by their attributes.


def _attributes(samples: Any) -> Mapping[str, Any]:
    """Return an object's attributes by name. `getattr` would also find the columns of a DataFrame."""
    return getattr(samples, "__dict__", {})


def _refuse_rank_share(samples: Any) -> None:
    """Refuse a dataset that gives only this rank's share, unless the user asked for that share with `rank=`.

    The datasets inside a loader or a concatenation are checked too.
    """
    attributes = _attributes(samples)
    rank_not_given = "_tfr_placement" in attributes and attributes["_tfr_placement"].rank is None
    if rank_not_given and (ranks := samples._tfr_world_size()) > 1:
        raise ValueError(
            f"The dataset is split over {ranks} ranks, so only this rank's share of it would be written. To write it "
            "all, give it rank=0, world_size=1 and write on one rank, or copy its files with reshard. To write each "
            "rank's share, give it rank= and world_size=, and give each rank a prefix of its own."
        )
    several = attributes.get("datasets")
    inner = [attributes.get("dataset"), *(several if isinstance(several, list | tuple) else ())]
    for dataset in filter(_attributes, inner):
        _refuse_rank_share(dataset)


def _makes_batches(samples: Any) -> bool:
    """Whether `samples` is a dataset or a loader that is known to give batches."""
    attributes = _attributes(samples)
    if "_tfr_placement" in attributes:
        return bool(samples._makes_batches())
    # A collate_fn of the user's own may return anything.
    if not getattr(attributes.get("collate_fn"), "__module__", "").startswith(("torch.", "torch_tfrecord.")):
        return False
    return attributes.get("batch_sampler") is not None or _makes_batches(attributes.get("dataset"))


def _specs_of_dataset(samples: Any, first: Any) -> Features:
    """Return those of a dataset's specs that describe its first sample. A transform may have changed some features."""
    specs = samples._head_features() if hasattr(samples, "_head_features") else getattr(samples, "features", None)
    if not isinstance(specs, Mapping) or not isinstance(first, Mapping):
        return {}
    return {name: spec for name, spec in specs.items() if _describes(spec, name, first)}


def _describes(spec: Any, name: str, sample: Mapping[str, Any]) -> bool:
    """Whether `sample[name]`, stored by `spec`, would read back unchanged."""
    if not isinstance(spec, Feature) or not is_writable(spec) or sample.get(name) is None:
        return False
    storage, value = spec.storage, sample[name]
    dtype, shape = storage.decoded
    item: Any = storage.element
    # An id cannot be stored as its text, a float list would round a CSV's float64, and a crop would be cropped again.
    if item.encoding == "text" or (item.encoding == "list" and dtype == "float64") or getattr(item, "crops", False):
        return False
    list_axes = storage.steps + storage.many  # the leading axes, which may have any length
    try:
        ExampleBuilder().put(name, value, storage)
        while list_axes and isinstance(value, list) and value:  # values of different shapes come as a list
            value, list_axes = value[0], list_axes - 1
        found = as_value(value)
    except (ValueError, TypeError):
        return False
    if found.untyped and found.dtype == "float32":  # the spec would round Python's floats, however large
        return False
    if found.dtype is None or storage.with_shape:
        return found.dtype in (None, dtype)
    sizes = found.array.shape[list_axes:]
    named_sizes_fit = all(size in sample and int(sample[size]) in sizes for size in item.sized_by)
    shape_fits = shape is None or (
        len(shape) == len(sizes) and all(wanted in (-1, size) for wanted, size in zip(shape, sizes, strict=True))
    )
    return found.dtype == dtype and shape_fits and named_sizes_fit
