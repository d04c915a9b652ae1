"""Writing a workload's shards, with TensorFlow."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.content import Arrays, generate
from benchmarks.digest import Digest
from benchmarks.workloads import BUCKETS, SHARDS, Workload

FRAMING_BYTES = 16
CHUNK_VALUES = 2**22


def write(workload: Workload) -> None:
    """Write the shards, DALI's indexes, and the digest of the values that went in."""
    digest = Digest()
    per_shard = workload.records // SHARDS
    step = min(max(CHUNK_VALUES // math.prod(workload.shape), 1), 2048)

    def chunks(first: int) -> Iterator[Arrays]:
        for start in range(first, first + per_shard, step):
            arrays = generate(workload, start, min(step, first + per_shard - start))
            hashed = {
                name: tf.strings.to_hash_bucket_fast(arrays[name], BUCKETS).numpy() for name in workload.category_names
            }
            digest.add(workload, {name: arrays[name] for name in workload.wanted or arrays} | hashed)
            yield arrays

    for shard, path in enumerate(workload.files):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if workload.kind == "csv":
            _write_csv(workload, path, chunks(shard * per_shard))
        elif workload.kind == "tsv":
            _write_tsv(workload, path, chunks(shard * per_shard))
        elif workload.kind == "fixed":
            _write_fixed(path, chunks(shard * per_shard))
        else:
            _write_examples(workload, path, Path(workload.offset_files[shard]), chunks(shard * per_shard))
    digest.save(workload.digest_file)


def _write_csv(workload: Workload, path: str, chunks: Iterable[Arrays]) -> None:
    with tf.io.gfile.GFile(path, "w") as file:
        file.write(",".join(workload.stored_columns) + "\n")
        for arrays in chunks:
            columns = [arrays[name].astype(str).tolist() for name in workload.stored_columns]
            file.write("".join(",".join(row) + "\n" for row in zip(*columns, strict=True)))


def _write_tsv(workload: Workload, path: str, chunks: Iterable[Arrays]) -> None:
    with tf.io.gfile.GFile(path, "w") as file:
        for arrays in chunks:
            cells = {name: arrays[name].astype(str) for name in workload.stored_columns}
            for number in range(workload.ints):
                cells[f"int_{number}"][arrays[f"int_{number}"] == 0] = ""
            columns = [column.tolist() for column in cells.values()]
            file.write("".join("\t".join(row) + "\n" for row in zip(*columns, strict=True)))


def _write_fixed(path: str, chunks: Iterable[Arrays]) -> None:
    with tf.io.gfile.GFile(path, "wb") as file:
        for arrays in chunks:
            labels = arrays["label"].astype(np.uint8)[:, None]
            file.write(np.hstack([labels, arrays["image"].reshape(len(labels), -1)]).tobytes())


def _write_examples(workload: Workload, path: str, offset_file: Path, chunks: Iterable[Arrays]) -> None:
    offset_file.parent.mkdir(exist_ok=True)
    offset = 0
    with (
        tf.io.TFRecordWriter(path, "GZIP" if workload.gzip else "") as writer,
        offset_file.open("w") as index,
    ):
        for arrays in chunks:
            for example in _examples(workload, arrays):
                if workload.shuffle_keys:
                    record = _with_shuffled_keys(example, random.Random(offset))
                else:
                    record = example.SerializeToString(deterministic=True)
                writer.write(record)
                index.write(f"{offset} {len(record) + FRAMING_BYTES}\n")
                offset += len(record) + FRAMING_BYTES


def _examples(workload: Workload, arrays: Arrays) -> Iterator[tf.train.Example]:
    """One message, refilled for each record: building 1,000 features anew would take minutes."""
    example = tf.train.Example()
    feature = example.features.feature
    scalars = []
    for name, dtype in workload.stored_columns.items():
        values = (feature[name].float_list if dtype == "float32" else feature[name].int64_list).value
        values.append(0)
        scalars.append((values, arrays[name].tolist()))
    for row in range(len(arrays["label"])):
        for values, column in scalars:
            values[0] = column[row]
        for name in workload.list_names:
            start, stop = arrays[f"{name}_offsets"][row : row + 2]
            feature[name].int64_list.value[:] = arrays[name][start:stop].tolist()
        if workload.kind == "tokens":
            feature["tokens"].int64_list.value[:] = np.trim_zeros(arrays["tokens"][row]).tolist()
        elif workload.kind == "jpeg":
            encoded = tf.io.encode_jpeg(arrays["image"][row].transpose(1, 2, 0), quality=90)
            feature["image"].bytes_list.value[:] = [encoded.numpy()]
        elif workload.kind == "crops":
            feature["image"].bytes_list.value[:] = [arrays["encoded"][row]]
        elif workload.kind == "raw":
            feature["image"].bytes_list.value[:] = [arrays["image"][row].tobytes()]
        yield example


def _with_shuffled_keys(example: tf.train.Example, rng: random.Random) -> bytes:
    """Protobuf offers no choice of key order, so the map's entries are serialised one by one."""
    features = sorted(example.features.feature.items())
    rng.shuffle(features)
    entries = b"".join(tf.train.Features(feature={key: value}).SerializeToString() for key, value in features)
    # Example.features and BytesList.value are both field 1 with a length, so they are framed alike.
    return tf.train.BytesList(value=[entries]).SerializeToString()
