"""tfx-bsl's batch decoder, fed with shuffled batches of records by tf.data. It runs in an environment of its own.

It gives Arrow's lists, and pays nothing for making arrays of them or for padding them.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

from benchmarks.contenders import CORES, Settings, tf_data
from benchmarks.content import Arrays
from benchmarks.workloads import Workload


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    if workload.kind not in ("raw", "table", "tokens", "ragged"):
        return None
    reading = {name: values for name, values in tf_data.choices(workload).items() if name != "parser"}
    return {"threads": list(dict.fromkeys([CORES, 1, 0]))} | reading


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[pa.RecordBatch]:
    schema, own = _schema(workload).SerializeToString(), threading.local()

    def decode(batch: tf_data.Batch) -> pa.RecordBatch:
        if not hasattr(own, "decoder"):  # one that threads share corrupts its memory
            own.decoder = ExamplesToRecordBatchDecoder(schema)
        return own.decoder.DecodeBatch(batch["records"].numpy())

    unparsed = tf_data.batches(workload, settings | {"parser": "none"}, endless)
    if not settings["threads"]:
        yield from map(decode, unparsed)
        return
    with ThreadPoolExecutor(settings["threads"]) as threads:
        ahead: deque[Future[pa.RecordBatch]] = deque()
        for batch in unparsed:
            ahead.append(threads.submit(decode, batch))
            if len(ahead) > 2 * settings["threads"]:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def size(batch: pa.RecordBatch) -> int:
    return batch.num_rows


def arrays(batch: pa.RecordBatch) -> Arrays:
    columns = {}
    for name, lists in zip(batch.schema.names, batch.columns, strict=True):
        if name == "image":
            columns[name] = np.stack([np.frombuffer(image, np.uint8) for image in lists.flatten().to_pylist()])
        elif name == "tokens":
            columns[name] = np.array([row + [0] * (512 - len(row)) for row in lists.to_pylist()])
        else:
            columns[name], columns[f"{name}_offsets"] = lists.flatten().to_numpy(), lists.offsets.to_numpy()
    return columns


def _schema(workload: Workload) -> schema_pb2.Schema:
    types = {name: "FLOAT" if dtype == "float32" else "INT" for name, dtype in workload.columns.items()}
    types |= dict.fromkeys(workload.list_names, "INT")
    if workload.kind == "tokens":
        types["tokens"] = "INT"
    elif workload.kind == "raw":
        types["image"] = "BYTES"
    return schema_pb2.Schema(feature=[schema_pb2.Feature(name=name, type=kind) for name, kind in types.items()])
