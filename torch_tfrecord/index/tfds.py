"""Reads a TensorFlow Datasets (TFDS) folder.

dataset_info.json gives its splits, their shards and their counts. Split strings such as "train[:80%]+test" are parsed
with TFDS's own arithmetic. features.json gives the specs: it is a tree of dicts, sequences and leaves, whose nested
names are joined with "/", as they are in the records.
"""

from __future__ import annotations

import itertools
import json
import posixpath  # object keys have slashes on every system, and Windows takes them in paths too
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import FLOATS, INTEGERS
from torch_tfrecord.errors import DataError, MissingShardError, quote, quote_some
from torch_tfrecord.features import Deflated, Depth, Feature, Features, Fixed, Image, Raw, Shaped, Unsigned, VarLen
from torch_tfrecord.storage.patterns import Files, as_paths, is_tfrecord_metadata, open_store, require_all
from torch_tfrecord.storage.stores import Entry, Shard, Store

SplitArgument: TypeAlias = str | Sequence[str] | None

INFO = "dataset_info.json"
FEATURES = "features.json"
LABELS_SUFFIX = ".labels.txt"
_FORMATS = ("tfrecord", "array_record")  # by preference, where a folder has both
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
# The kinds of feature that are not simply their Python class's name with a small first letter
_KINDS_OF_CLASSES = {
    "BBoxFeature": "boundingBox",
    "Dataset": "sequence",
    "LabeledImage": "image",
    "Scalar": "tensor",
    "TranslationVariableLanguages": "translation",
}

_TERM = re.compile(r"([^\[]*)(?:\[(.*)\])?", re.DOTALL)
_SLICE = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?:(?:(-?[\d_.]+)(%|shard)?)?")
_SPELLING = 'Write it as "train[:80%]", "train[100:200]", "train[:2shard]", "train+test" or "all"'


class Split(NamedTuple):
    """What dataset_info.json says about one split."""

    counts: dict[str, int]  # by the shard's path within the folder
    size: int  # of all payloads, or 0 if the files' sizes do not follow from it


class Selection(NamedTuple):
    """A range of one split's records."""

    split: str
    start: int
    stop: int


def load_json(store: Store, entry: Entry) -> Any:
    data = store.read_all(entry.name, 0, entry.size)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not valid JSON ({error}). Restore it.", path=store.path(entry.name)) from None


def unwrap(node: dict[str, Any]) -> tuple[str, Any]:
    """Return the kind and body of a node of features.json. New files give the kind as a key, old ones a class."""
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


def class_counts(node: dict[str, Any], keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], int]]:
    """Yield the keys that lead to each feature in features.json, and its number of classes, or 0 if it is no label."""
    kind, body = unwrap(node)
    if kind == "featuresDict":
        for key, child in body.get("features", {}).items():
            yield from class_counts(child, (*keys, key))
    elif kind == "sequence":
        yield from class_counts(body["feature"], keys)
    elif kind == "classLabel":
        yield keys, int(body.get("numClasses") or body.get("num_classes") or 0)
    else:
        yield keys, 0


def read_splits(store: Store, info: Entry) -> list[dict[str, Split]]:
    """Return the splits by name, once for each of the dataset's file formats that we read, the preferred one first."""
    stored = load_json(store, info)
    try:
        offered = [stored.get("fileFormat") or "tfrecord", *stored.get("alternativeFileFormats", ())]
        if not set(offered) & set(_FORMATS):
            cause = f"the dataset is stored as {quote_some(offered)}, not as TFRecord or ArrayRecord."
            raise DataError(f'{cause} Prepare it with file_format="tfrecord".', path=store.path(info.name))
        return [
            {split["name"]: _parse_split(stored["name"], split, format) for split in stored["splits"]}
            for format in _FORMATS
            if format in offered and stored["splits"]
        ]
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return []  # other libraries use the same file name


def _parse_split(dataset: str, split: dict[str, Any], format: str) -> Split:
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
    """Return a split's shards, or None if `files` is no TFDS folder. `split` may be None if there is only one."""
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
            return [shard for chosen in selections for shard in _shards(store, folder, splits[chosen.split], chosen)]
        except MissingShardError as error:
            missing.append(error)
    raise missing[0]


def _find_info(store: Store, folder: str, surely_tfds: bool) -> tuple[str, Entry | None]:
    """Return the folder with dataset_info.json, and that file. It is `folder`, or its one subfolder such as 3.0.1."""
    found = store.entry(folder)
    if not (found and found.is_folder):
        return folder, None
    if info := store.entry(posixpath.join(folder, INFO)):
        return folder, info
    versions = store.children(folder, lambda base: bool(_VERSION.fullmatch(base)))
    subfolders = (entry for entry in versions if entry.is_folder)
    infos = {version: info for version in subfolders if (info := store.entry(posixpath.join(version.name, INFO)))}
    if not infos or not (surely_tfds or _holds_no_shards(store, folder)):
        return folder, None
    if len(infos) > 1:
        cause = f"it holds several versions of a TFDS dataset: {quote_some(sorted(entry.base for entry in infos))}."
        raise DataError(f"{cause} Pass the folder of one.", path=store.path(folder))
    version, info = infos.popitem()
    return version.name, info


def _holds_no_shards(store: Store, folder: str) -> bool:
    return all(entry.is_folder for entry in store.children(folder, lambda base: not is_tfrecord_metadata(base)))


def _selections(split: SplitArgument, splits: dict[str, Split], path: str) -> list[Selection]:
    if split is None and len(splits) > 1:
        raise DataError(f"pass split= as one of: {quote_some(splits)}. Or name its shards with a glob.", path=path)
    lengths = {name: list(stored.counts.values()) for name, stored in splits.items()}
    try:
        selections = _parse_selections("all" if split is None else split, lengths)
    except ValueError as error:
        raise DataError(str(error), path=path) from None
    if not any(splits[chosen.split].counts for chosen in selections):
        raise DataError(f"it lists no shards for split {quote(selections[0].split)}. Name them with a glob.", path=path)
    return selections


def _shards(store: Store, folder: str, split: Split, selection: Selection) -> list[Shard]:
    """Return the shards that hold the selection, each with its `part`. The split's other files need not exist."""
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
        paths = [posixpath.join(folder, name) for name in names]
        entries = require_all(store, paths, f"split {quote(selection.split)}")
        for name, entry in zip(names, entries, strict=True):
            home = folder if subfolder else None
            shards.append(Shard(store, entry, store.path(entry.name), part=parts[name], tfds_folder=home))
    return shards


def _parse_selections(split: str | Sequence[str], lengths: Mapping[str, Sequence[int]]) -> list[Selection]:
    """Parse the user's `split`. `lengths` has each split's counts, shard by shard. ["a", "b"] means "a+b"."""
    texts = list(split) if isinstance(split, Iterable) and not isinstance(split, str) else [split]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(f'split must be a string such as "train[:80%]", or a list of them, not {split!r}.')
    selections = []
    for term in map(str.strip, "+".join(map(str, texts)).split("+")):
        match = _TERM.fullmatch(term)
        if match and match[1] in lengths:
            selections.append(Selection(match[1], *_bounds(term, match[2], lengths[match[1]])))
        elif term == "all":
            selections += [Selection(name, 0, sum(counts)) for name, counts in lengths.items()]
        else:
            raise ValueError(f"there is no split {quote(term)}. Pass split= as one of: {quote_some(lengths)}.")
    return selections


def _bounds(term: str, selector: str | None, lengths: Sequence[int]) -> tuple[int, int]:
    """Return the start and stop of a term such as "train[:80%]", whose `selector` is ":80%"."""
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
    """Convert a slice's shards or percentages to records. A negative result counts from the end."""
    if single := re.fullmatch(r"(-?\d+)shard", selector):
        selector += f":{int(single[1]) + 1}"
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


_MODES = {-1: None, 1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # by the number of channels
_SIMPLE = {"classLabel": Fixed("int64"), "text": Fixed("str"), "boundingBox": Fixed("float32", (4,))}


def tfds_features(stored: Any) -> tuple[Features, list[str]]:
    """Return the specs for a parsed features.json, and the names of the features whose types have no spec."""
    features: Features = {}
    unknown: list[str] = []
    _walk(stored, "", 0, features, unknown)
    return dict(sorted(features.items())), unknown


def _walk(node: Any, name: str, depth: int, features: Features, unknown: list[str]) -> None:
    """Add the features at and below `node` to `features`, or to `unknown`. `depth` counts the sequences around it."""
    try:
        kind, body = unwrap(node)
        if kind in ("featuresDict", "translation"):
            for key, child in _children(kind, body).items():
                _walk(child, f"{name}/{key}" if name else key, depth, features, unknown)
        elif kind == "sequence":
            _walk(body["feature"], name, depth + 1, features, unknown)
        elif kind == "video":
            _walk({"image": body | {"shape": _shape(body)[1:]}}, name, depth + 1, features, unknown)
        else:
            for suffix, spec in _stored_specs(kind, body).items():
                features |= _in_sequences(name + suffix, spec, depth)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        unknown.append(name)


def _children(kind: str, body: dict[str, Any]) -> Any:
    """The nodes below a dict of features, by name. A translation is stored as a dict of texts."""
    if kind == "featuresDict":
        return body.get("features", {})
    if body.get("variableLanguagesPerExample"):
        return {name: {"sequence": {"feature": {"text": {}}}} for name in ("language", "translation")}
    return {str(name): {"text": {}} for name in body["languages"]}


def _stored_specs(kind: str, body: dict[str, Any]) -> Features:
    """The specs for one leaf, by the suffix that the records add to its name. That is usually just "".

    Raises `ValueError` for a type that has no spec.
    """
    if body.get("use_encoder"):
        return {"": VarLen("int64")}  # text as token numbers
    if kind in _SIMPLE:
        return {"": _SIMPLE[kind]}
    shape = _shape(body)
    if kind == "image":
        return {"": _image(body.get("dtype", "uint8"), shape)}
    if kind not in ("tensor", "audio"):
        raise ValueError("a feature type that the dataset itself defines")
    if body.get("lazyDecode") or body.get("lazy_decode"):
        return {"": Fixed("bytes")}
    dtype, encoding = body["dtype"].replace("string", "bytes"), body.get("encoding", "none").lower()
    if encoding == "none":
        return {"": _tensor(dtype, shape, bool(body.get("optional")))}
    raw = {"bytes": Raw, "zlib": Deflated}[encoding]
    if shape.count(-1) > 1:
        return {"/value": raw(dtype, (-1,)), "/shape": Fixed("int64", (len(shape),))}
    return {"": raw(dtype, shape)}


def _shape(body: dict[str, Any]) -> tuple[int, ...]:
    """A leaf's shape, with -1 for each unknown size."""
    listed = body.get("shape") or []
    listed = listed.get("dimensions", []) if isinstance(listed, dict) else listed
    return tuple(-1 if size is None else int(size) for size in listed)


def _image(dtype: str, shape: tuple[int, ...]) -> Image:
    if len(shape) != 3:
        raise ValueError("an animation, of which Image gives only the first frame")
    size, channels = None if shape[:2] == (-1, -1) else shape[:2], shape[2]
    if dtype == "uint8":
        return Image(_MODES[channels or -1], stored_size=size)
    if dtype not in ("uint16", "float32") or channels != 1:
        raise ValueError("Pillow keeps only 8 bits of a colour")
    return Depth(dtype=dtype, stored_size=size)


def _tensor(dtype: str, shape: tuple[int, ...], optional: bool) -> Feature:
    """The spec for a tensor that is stored as a flat list of its values."""
    item = Unsigned() if dtype == "uint64" else dtype
    if shape[:1] == (-1,):
        return VarLen(item, shape[1:])
    if -1 in shape:
        return Shaped(VarLen(item), shape)
    return Fixed(item, shape, _missing_value(dtype) if optional else None)


def _missing_value(dtype: str) -> Any:
    """The value that TFDS gives for an optional tensor that is missing."""
    if dtype in FLOATS:
        return np.finfo(dtype).min
    if dtype in INTEGERS:
        return False if dtype == "bool" else np.iinfo(dtype).min
    return b""


def _in_sequences(name: str, spec: Feature, depth: int) -> Features:
    """The specs for a leaf inside `depth` sequences. From two on, TFDS stores flat values and row lengths."""
    if not depth:
        # `stored_size` gives an empty sequence of images its shape, so a single image does not need it.
        return {name: replace(spec, stored_size=None) if isinstance(spec, Image) else spec}
    flat = VarLen(spec.dtype, spec.shape) if isinstance(spec, Fixed) else VarLen(spec)
    if depth == 1:
        return {name: flat}
    lengths = {f"{name}/ragged_row_lengths_{level}": VarLen("int64") for level in range(depth - 1)}
    return {f"{name}/ragged_flat_values": flat, **lengths}
