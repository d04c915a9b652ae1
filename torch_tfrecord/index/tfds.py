"""A TensorFlow Datasets folder: its splits, their shards and their counts.

TFDS's split strings, such as "train[:80%]+test", by TFDS's own arithmetic.
"""

from __future__ import annotations

import itertools
import json
import posixpath  # object keys have slashes on every system, and Windows takes them in paths too
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch_tfrecord.errors import DataError, MissingShardError, quote, quote_some
from torch_tfrecord.storage.patterns import Files, as_paths, is_tfrecord_metadata, open_store, require_all
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import Entry, Store

SplitArgument: TypeAlias = str | Sequence[str] | None

_TERM = re.compile(r"([^\[]*)(?:\[(.*)\])?", re.DOTALL)
_SLICE = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?:(?:(-?[\d_.]+)(%|shard)?)?")
_SPELLING = 'Write it as "train[:80%]", "train[100:200]", "train[:2shard]", "train+test" or "all"'


class Selection(NamedTuple):
    split: str
    start: int
    stop: int


def select(split: str | Sequence[str], lengths: Mapping[str, Sequence[int]]) -> list[Selection]:
    """`lengths` gives each split's records, shard by shard. A list of strings selects what their sum does."""
    texts = list(split) if isinstance(split, Iterable) and not isinstance(split, str) else [split]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(f'split must be a string such as "train[:80%]", or a list of them, not {split!r}.')
    selections = []
    for term in map(str.strip, "+".join(map(str, texts)).split("+")):
        match = _TERM.fullmatch(term)
        if match and match[1] in lengths:
            selections.append(Selection(match[1], *_bounds(term, match[2], lengths[match[1]])))
        elif term == "all":
            selections += [Selection(name, 0, sum(own)) for name, own in lengths.items()]
        else:
            raise ValueError(f"there is no split {quote(term)}. Pass split= as one of: {quote_some(lengths)}.")
    return selections


def _bounds(term: str, selector: str | None, lengths: Sequence[int]) -> tuple[int, int]:
    total = sum(lengths)
    try:
        start, stop = (0, total) if selector is None else _edges(selector, lengths)
    except (ValueError, OverflowError):
        raise ValueError(f"split={quote(term)} is not a slice that TFDS takes. {_SPELLING}.") from None
    if max(abs(start), abs(stop)) > total:
        raise ValueError(f"split={quote(term)} reaches past the split's {total} records.")
    start, stop = (edge + total if edge < 0 else edge for edge in (start, stop))
    if start > stop:  # TFDS fails on most of these, and reads to the end of a shard on the rest
        raise ValueError(f"split={quote(term)} starts at record {start}, after its end at {stop}.")
    return start, stop


def _edges(selector: str, lengths: Sequence[int]) -> tuple[int, int]:
    """Negative ones count from the end."""
    if one := re.fullmatch(r"(-?\d+)shard", selector):
        selector += f":{int(one[1]) + 1}"
    match = _SLICE.fullmatch(selector)
    if not match:
        raise ValueError
    start, stop, unit, total = match[1], match[3], match[2] or match[4], sum(lengths)
    if unit == "shard":
        last = int(stop or 0)
        return sum(lengths[: int(start or 0)]), sum(lengths[: last if last > 0 else len(lengths) + last])
    if unit == "%":
        least, most = float(start or 0), float(stop or 100)
        if max(abs(least), abs(most)) > 100:
            raise ValueError
        return round(least * total / 100), round(most * total / 100)
    return int(start or 0), int(stop or total)


INFO = "dataset_info.json"
FEATURES = "features.json"
LABELS_SUFFIX = ".labels.txt"
_FORMATS = ("tfrecord", "array_record")  # by preference, where a folder has both
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_KINDS_OF_CLASSES = {
    "BBoxFeature": "boundingBox",
    "Dataset": "sequence",
    "LabeledImage": "image",
    "Scalar": "tensor",
    "TranslationVariableLanguages": "translation",
}


class Split(NamedTuple):
    counts: dict[str, int]  # by the shard's path within the folder
    size: int  # of all payloads, or 0 if the files' sizes do not follow from it


def load_json(store: Store, entry: Entry) -> Any:
    data = store.read_all(entry.name, 0, entry.size)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not valid JSON ({error}). Restore it.", path=store.path(entry.name)) from None


def unwrap(node: dict[str, Any]) -> tuple[str, Any]:
    """A feature's kind and body. Today's features.json names the kind by a key, and older ones give a class."""
    if "content" not in node:
        (kind,) = node.keys() - {"pythonClassName", "description", "valueRange"}
        return kind, node[kind]
    name, body = node["type"].rpartition(".")[2], node["content"]
    body = json.loads(body) if isinstance(body, str) else body
    if name == "FeaturesDict" and not node.get("proto_cls"):
        body = {"features": body}
    if name == "TranslationVariableLanguages":
        body = {"variableLanguagesPerExample": True}
    return _KINDS_OF_CLASSES.get(name, name[0].lower() + name[1:]), body


def read_splits(store: Store, info: Entry) -> list[dict[str, Split]]:
    """The splits by name, once for each of the dataset's formats that we read."""
    stored = load_json(store, info)
    try:
        offered = [stored.get("fileFormat") or "tfrecord", *stored.get("alternativeFileFormats", ())]
        if not set(offered) & set(_FORMATS):
            cause = f"the dataset is stored as {quote_some(offered)}, not as TFRecord or ArrayRecord."
            raise DataError(f'{cause} Prepare it with file_format="tfrecord".', path=store.path(info.name))
        return [
            {split["name"]: _split(stored["name"], split, format) for split in stored["splits"]}
            for format in _FORMATS
            if format in offered and stored["splits"]
        ]
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return []  # other libraries use the same file name


def _split(dataset: str, split: dict[str, Any], format: str) -> Split:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    if not all(0 <= length < 2**62 for length in lengths):
        raise ValueError
    digits = max(5, len(str(len(lengths))))
    counts = {}
    for number, length in enumerate(lengths):
        index, total = f"{number:0{digits}}", f"{len(lengths):0{digits}}"
        fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": format}
        fields |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
        name = split.get("filepathTemplate") or _TEMPLATE
        for key, value in fields.items():
            name = name.replace(f"{{{key}}}", value)
        counts[name] = length
    return Split(counts, int(split.get("numBytes", 0)) if format == "tfrecord" else 0)


def split_shards(files: Files, split: SplitArgument, storage_options: dict[str, Any] | None) -> list[Shard] | None:
    """The shards of a split, if `files` is a TFDS folder. The split may be left out where there is only one."""
    paths = as_paths(files)
    store, folder = open_store(paths[0], storage_options)
    folder, info = _find_info(store, folder, split is not None) if len(paths) == 1 else (folder, None)
    formats = read_splits(store, info) if info else []
    if not formats:
        if split is not None:
            cause = f"split= needs the one TFDS folder that holds {INFO}, such as mnist/3.0.1."
            raise DataError(f"{cause} For other data, name the split's files with a glob.", path=store.path(folder))
        return None
    selections = _selections(split, formats[0], store.path(folder))
    missing = []
    for splits in formats:  # people often fetch the files of one format only
        try:
            return [shard for one in selections for shard in _shards(store, folder, splits[one.split], one)]
        except MissingShardError as error:
            missing.append(error)
    raise missing[0]


def _find_info(store: Store, folder: str, surely_tfds: bool) -> tuple[str, Entry | None]:
    """The folder itself, or its only version, with the metadata there."""
    found = store.entry(folder)
    if not (found and found.is_folder):
        return folder, None
    if info := store.entry(posixpath.join(folder, INFO)):
        return folder, info
    versions = store.children(folder, lambda base: bool(_VERSION.fullmatch(base)))
    infos = {one: info for one in versions if one.is_folder and (info := store.entry(posixpath.join(one.name, INFO)))}
    if not infos or not (surely_tfds or _holds_no_shards(store, folder)):
        return folder, None
    if len(infos) > 1:
        cause = f"it holds several versions of a TFDS dataset: {quote_some(sorted(one.base for one in infos))}."
        raise DataError(f"{cause} Pass the folder of one.", path=store.path(folder))
    version, info = infos.popitem()
    return version.name, info


def _holds_no_shards(store: Store, folder: str) -> bool:
    return all(entry.is_folder for entry in store.children(folder, lambda base: not is_tfrecord_metadata(base)))


def _selections(split: SplitArgument, splits: dict[str, Split], path: str) -> list[Selection]:
    if split is None and len(splits) > 1:
        raise DataError(f"pass split= as one of: {quote_some(splits)}. Or name its shards with a glob.", path=path)
    try:
        selections = select("all" if split is None else split, {n: [*one.counts.values()] for n, one in splits.items()})
    except ValueError as error:
        raise DataError(str(error), path=path) from None
    if not any(splits[one.split].counts for one in selections):
        raise DataError(f"it lists no shards for split {quote(selections[0].split)}. Name them with a glob.", path=path)
    return selections


def _shards(store: Store, folder: str, split: Split, selection: Selection) -> list[Shard]:
    """Only the files that hold some of the selection need exist."""
    parts, first = {}, 0
    whole = selection.stop - selection.start == sum(split.counts.values())
    for name, count in split.counts.items():
        start, stop = max(selection.start - first, 0), min(selection.stop - first, count)
        if whole or start < stop:
            parts[name] = None if stop - start == count else (start, stop)
        first += count
    parts = parts or dict.fromkeys(list(split.counts)[:1], (0, 0))  # an empty dataset still has features
    shards = []
    for subfolder, group in itertools.groupby(parts, posixpath.dirname):
        names = list(group)
        entries = require_all(store, [posixpath.join(folder, one) for one in names], f"split {quote(selection.split)}")
        for name, entry in zip(names, entries, strict=True):
            home = folder if subfolder else None
            shards.append(Shard(store, entry, store.path(entry.name), part=parts[name], tfds_folder=home))
    return shards
