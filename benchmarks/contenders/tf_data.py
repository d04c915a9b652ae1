"""tf.data: shuffle the records, batch them, parse the batches in parallel, and prefetch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from benchmarks.contenders import CORES, Settings
from benchmarks.content import Arrays
from benchmarks.workloads import BUCKETS, SHARDS, Workload

Batch = dict[str, tf.Tensor]


def choices(workload: Workload) -> dict[str, list[Any]]:
    # "split" runs a whole pipeline, with a buffer of its own, for each core, as DataLoader workers do.
    # Autotuning keeps statistics for every record, which can cost more than it gains.
    settings: dict[str, list[Any]] = {
        "reading": ["split", "sequential", "interleaved"],
        "autotune": [False, True],
        "read_kib": [256, 8192],
    }
    if workload.kind in ("csv", "tsv"):
        settings["parser"] = ["decode_csv", "CsvDataset"]
    elif workload.kind == "tokens":
        settings["parser"] = ["padded", "ragged"]
    elif workload.kind == "crops":
        settings["dct_method"] = ["INTEGER_ACCURATE", "INTEGER_FAST"]
    return settings


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[Batch]:
    calls = tf.data.AUTOTUNE if settings["autotune"] else CORES
    read = functools.partial(_read, workload, settings)
    parse = functools.partial(_parse, workload, settings)

    def pipeline(files: tf.data.Dataset, parsers: int | None) -> tf.data.Dataset:
        deterministic = False if parsers else None
        files = files.shuffle(SHARDS)
        if settings["reading"] == "interleaved":
            records = files.interleave(
                read, CORES, block_length=workload.batch_size, num_parallel_calls=calls, deterministic=False
            )
        else:
            records = files.flat_map(read)
        # One iterator serves all epochs, so the graph is optimised and tuned only once.
        records = records.shuffle(workload.buffer).repeat(None if endless else 1)
        if workload.is_jpeg:
            # Decoding takes one image at a time; tf.data fuses this map with the batching after it.
            decoded = records.map(parse, num_parallel_calls=parsers, deterministic=deterministic)
            return decoded.batch(workload.batch_size, drop_remainder=True)
        batched = records.batch(workload.batch_size, drop_remainder=True)
        return batched.map(parse, num_parallel_calls=parsers, deterministic=deterministic)

    files = tf.data.Dataset.from_tensor_slices(workload.files)
    if settings["reading"] == "split":
        ways = min(CORES, SHARDS)
        dataset = tf.data.Dataset.range(ways).interleave(
            lambda way: pipeline(files.shard(ways, way), None),
            ways,
            num_parallel_calls=ways,
            deterministic=False,
        )
    else:
        dataset = pipeline(files, calls)
    options = tf.data.Options()
    options.autotune.enabled = settings["autotune"]
    yield from dataset.prefetch(calls).with_options(options)


def size(batch: Batch) -> int:
    return len(batch["label"])


def arrays(batch: Batch) -> Arrays:
    return {name: tensor.numpy() for name, tensor in batch.items()}


@tf.autograph.experimental.do_not_convert
def _read(workload: Workload, settings: Settings, path: tf.Tensor) -> tf.data.Dataset:
    buffer_size = settings["read_kib"] * 1024
    if workload.kind == "fixed":
        return tf.data.FixedLengthRecordDataset(path, 1 + math.prod(workload.shape), buffer_size=buffer_size)
    if workload.kind not in ("csv", "tsv"):
        return tf.data.TFRecordDataset(path, "GZIP" if workload.gzip else "", buffer_size=buffer_size)
    header = workload.kind == "csv"
    if settings["parser"] == "CsvDataset":
        return tf.data.experimental.CsvDataset(path, buffer_size=buffer_size, header=header, **_dialect(workload))
    lines = tf.data.TextLineDataset(path, buffer_size=buffer_size)
    return lines.skip(1) if header else lines


@tf.autograph.experimental.do_not_convert
def _parse(workload: Workload, settings: Settings, *fields: tf.Tensor) -> Batch:
    records = fields[0]
    if settings.get("parser") == "none":  # for a peer that has a parser and no reader
        return {"records": records}
    if workload.kind in ("csv", "tsv"):
        columns = fields if settings["parser"] == "CsvDataset" else tf.io.decode_csv(records, **_dialect(workload))
        batch = dict(zip(workload.columns, columns, strict=True))
        return batch | {name: tf.strings.to_hash_bucket_fast(batch[name], BUCKETS) for name in workload.category_names}
    if workload.kind == "fixed":
        rows = tf.io.decode_raw(records, tf.uint8)
        return {
            "label": tf.cast(rows[:, 0], tf.int64),
            "image": tf.reshape(rows[:, 1:], (-1, *workload.shape)),
        }
    features = {name: tf.io.FixedLenFeature((), dtype) for name, dtype in workload.columns.items()}
    if workload.shape:
        features["image"] = tf.io.FixedLenFeature((), tf.string)
    if workload.kind == "jpeg":
        sample = tf.io.parse_single_example(records, features)
        return sample | {"image": tf.io.decode_jpeg(sample["image"], channels=3)}
    if workload.kind == "crops":
        sample = tf.io.parse_single_example(records, features)
        return sample | {"image": _random_crop(workload, settings, sample["image"])}
    if workload.kind == "tokens" and settings["parser"] == "ragged":
        batch = tf.io.parse_example(records, features | {"tokens": tf.io.RaggedFeature(tf.int64)})
        return batch | {"tokens": batch["tokens"].to_tensor()}
    if workload.kind == "tokens":
        features["tokens"] = tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True)
    features |= {name: tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64) for name in workload.list_names}
    batch = tf.io.parse_example(records, features)
    for name in workload.list_names:
        # Plain tensors leave the iterator faster than a RaggedTensor does.
        batch |= {name: batch[name].values, f"{name}_offsets": batch[name].row_splits}
    if workload.kind == "raw":
        batch["image"] = tf.reshape(tf.io.decode_raw(batch["image"], tf.uint8), (-1, *workload.shape))
    return batch


def _random_crop(workload: Workload, settings: Settings, jpeg: tf.Tensor) -> tf.Tensor:
    """Only the crop is decoded."""
    corner, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.io.extract_jpeg_shape(jpeg),
        tf.zeros((1, 0, 4)),
        min_object_covered=0.0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    window = tf.concat([corner[:2], extent[:2]], 0)
    crop = tf.io.decode_and_crop_jpeg(jpeg, window, channels=3, dct_method=settings["dct_method"])
    return tf.cast(tf.image.resize(crop, workload.shape[1:], antialias=workload.antialias), tf.uint8)


def _dialect(workload: Workload) -> dict[str, Any]:
    if workload.kind == "csv":
        return {"record_defaults": [tf.constant([], dtype) for dtype in workload.columns.values()]}
    defaults = [[""] if name in workload.category_names else tf.constant([0], tf.int64) for name in workload.columns]
    return {"record_defaults": defaults, "field_delim": "\t", "use_quote_delim": False}
