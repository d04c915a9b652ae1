"""Which label each class of images gets, so that it is the same in every split."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from torch_tfrecord.errors import DataError, quote, quote_some
from torch_tfrecord.formats.tfrecord import ExampleCodec
from torch_tfrecord.index.folders import load_index
from torch_tfrecord.index.lookup import Sidecars
from torch_tfrecord.storage.patterns import INDEX_SUFFIX
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.writing.converters.sources import decoded_with_progress, visible
from torch_tfrecord.writing.series import Series

Labels: TypeAlias = dict[str, int]  # by the class's name
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?)(?![a-z])", re.IGNORECASE)


def choose_classes(
    folder: str, used: set[str], given: Sequence[str] | None, series: Series, has_images: Callable[[str], bool]
) -> list[str]:
    """The classes in the order of their labels. `used` are those of which `folder` has images."""
    written = {path: labels for path, labels in _written_splits(series) if not used.isdisjoint(labels)}
    fullest = max(written.values(), key=len, default={})
    if given is not None:
        classes = _checked(given, used, folder)
    elif used <= fullest.keys():
        names = {label: name for name, label in fullest.items()}
        classes = [names.get(label, str(label)) for label in range(max(names) + 1)]
    else:
        classes = _classes_of_splits(folder, has_images)
    ours = {name: label for label, name in enumerate(classes)}
    for path, labels in written.items():
        for name, label in labels.items():
            if ours.get(name) != label and (name in ours or label < len(classes)):
                own = quote(classes[label]) if label < len(classes) else "no class"
                cause = f"label {label} is {quote(name)} in this split, and would be {own} in the new one."
                fix = "Pass --classes (classes=) with this split's classes first and the new ones after them"
                raise DataError(f"{cause} {fix}, or delete this split and convert it after the new one.", path=path)
    return classes


def class_name(base: str) -> str:
    """A folder's name need not be UTF-8."""
    return base.encode(errors="backslashreplace").decode()


def _checked(given: Sequence[str], used: set[str], folder: str) -> list[str]:
    if isinstance(given, str) or not all(isinstance(name, str) for name in given):
        raise TypeError('classes must be a list of names, such as ["cat", "dog"].')
    if twice := [name for name, count in Counter(given).items() if count > 1]:
        raise ValueError(f"--classes (classes=) has {quote(twice[0])} twice. Name each class once.")
    if unknown := sorted(used.difference(given)):
        cause = f"--classes (classes=) lacks {quote_some(unknown, 5)}, of which there are images."
        raise DataError(f"{cause} Name every class.", path=folder)
    return list(given)


def _classes_of_splits(folder: str, has_images: Callable[[str], bool]) -> list[str]:
    """The folder's own, and those of the splits beside it that are named as `train` and `val` are, and share some.

    Any other folder of images that has half of all their classes in common with it may be a split too, or may not.
    """
    parent, own = os.path.split(os.path.abspath(folder))
    classes, beside = (
        _subfolders(folder),
        {base: _subfolders(os.path.join(parent, base)) for base in _subfolders(parent)},
    )

    def is_named_alike(base: str) -> bool:
        return _SPLIT.sub("/", base) == _SPLIT.sub("/", own) and bool(beside[base] & classes)

    def overlaps(base: str) -> bool:
        shared = beside[base] & classes
        is_close = 2 * len(shared) >= len(beside[base] | classes)
        return is_close and any(has_images(os.path.join(parent, base, name)) for name in shared)

    for _ in beside:  # two splits may be linked only through a third
        if not (splits := [base for base in beside if not beside[base] <= classes and is_named_alike(base)]):
            break
        classes = classes.union(*(beside[base] for base in splits))
    for base in sorted(beside):
        if sorted(classes | beside[base])[: len(classes)] != sorted(classes) and overlaps(base):
            cause = f"{quote(base)} beside it has more classes: {quote_some(sorted(beside[base] - classes), 5)}."
            fix = "Pass --classes (classes=) with those of both if they are splits of one dataset, or its own."
            raise DataError(f"{cause} {fix}", path=folder)
    return list(map(class_name, sorted(classes)))


def _subfolders(folder: str) -> set[str]:
    with suppress(OSError), os.scandir(folder) as entries:  # a folder beside the source may be somebody else's
        return {entry.name for entry in entries if entry.is_dir()}.intersection(visible(folder))
    return set()


def _written_splits(series: Series) -> Iterator[tuple[str, Labels]]:
    """The other series of images in the output folder: each one's index, and its labels."""
    store = series.target.store

    def file(base: str) -> Shard | None:
        entry = store.entry(series.index.removesuffix(os.path.basename(series.index)) + base)
        return entry and Shard(store, entry, store.path(entry.name))

    for base in series.target.names(series.folder):
        is_other = base.endswith(INDEX_SUFFIX) and base != os.path.basename(series.index)
        if not (is_other and (found := file(base)) and (index := load_index(found).content)):
            continue
        of_images = {"class_name", "label", "filename"} <= (index.features or {}).keys()
        if of_images and (shards := list(filter(None, (file(listing.name) for listing in index.listings)))):
            names = (index.class_names or {}).get("label")
            yield found.path, {name: label for label, name in enumerate(names)} if names else _labels_in(shards)


def _labels_in(shards: list[Shard]) -> Labels:
    """For an index that does not list them."""
    for number, shard in enumerate(shards):
        shard.number = number
    codec = ExampleCodec(shards, {"class_name": "str", "label": "int64"}, Sidecars())
    labels: Labels = {}
    for _, columns in decoded_with_progress(codec, "Reading classes"):
        names: Any = columns["class_name"]
        labels.update(zip(names, np.asarray(columns["label"]).tolist(), strict=True))
    return labels
