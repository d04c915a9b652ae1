"""Every TFRecord file among the real ones gives TensorFlow's values, with no features passed."""

import csv
import gzip
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.payloads import one_batch, plain, typed

EXAMPLES = [
    "audioset/-g.tfrecord",
    "audioset/HQ.tfrecord",
    "audioset/kP.tfrecord",
    "bert-pretrain/tf_examples.tfrecord",
    "hadoop/part-m-00000",
    "hadoop/part-m-00000.gz",
    "js-pwnall/data.tfrecord",
    "roboflow-chess/pieces.tfrecord",
    "scio-iris/part-00000-of-00003.tfrecords",
    *(f"spark-connector/part-r-0000{i}" for i in range(4)),
    "tfx-next-page/data.tfrecord.gz",
    "tfx-penguin/data_tfrecord-00000-of-00001.gz",
    "tfx-sequence/data_tfrecord_eval.gz",
    "tfx-taxi-transformed/transformed_examples-00000-of-00001.gz",
    "tfx-taxi/data_tfrecord-00000-of-00012.gz",
    "torchdata/example.tfrecord",
    "torchdata/sequence_example.tfrecord",
    "ydf-toy/toy.tfe-tfrecord-00000-of-00002",
    "ydf-toy/toy.tfe-tfrecord-00001-of-00002",
    "zlib-baskerville/test-3.tfr",
    "zlib-baskerville/train-7.tfr",
]
OTHERS = {
    "grain-raw/morris_sequence_first_5.tfrecord": "not an Example",
    "ranking-elwc/train_numerical_elwc.tfrecord": "not (an )?Example",
    "tensorboard-torch/events.out.tfevents.1622543341.host.86862.0": "TensorBoard event",
}
MNIST = "tfds/mnist/3.0.1/mnist-test.tfrecord-00000-of-00001"
BRIDGE = "tfds/bridge_dataset/1.0.0/bridge_dataset-train.tfrecord-00000-of-00001"

pytestmark = pytest.mark.filterwarnings("ignore:.*-of-")  # some series are here only in part


@pytest.fixture(scope="module")
def manifest(real_data):
    with open(real_data / "MANIFEST.tsv", newline="") as file:
        return {row["path"]: row for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)}


@pytest.fixture
def their_payloads(tf, real_data, manifest):
    def read(path):
        compression = manifest[path]["compression"].replace("none", "").upper()
        payloads = list(tf.compat.v1.io.tf_record_iterator(str(real_data / path), compression))
        assert len(payloads) == int(manifest[path]["record count"])
        return payloads

    return read


def their_values(tf, payloads):
    """Each feature's rows by TensorFlow's parser, for every name and type that its messages show."""
    context, lists = {}, {}
    for message in map(tf.train.SequenceExample.FromString, payloads):
        steps = [
            (lists, name, step) for name, held in message.feature_lists.feature_list.items() for step in held.feature
        ]
        for kinds, name, feature in [*((context, *item) for item in message.context.feature.items()), *steps]:
            kinds[name] = kinds.get(name) or feature.WhichOneof("kind")
    dtypes = {"int64_list": "int64", "float_list": "float32", "bytes_list": "string", None: "string"}
    context, lists = ({name: tf.io.RaggedFeature(dtypes[kind]) for name, kind in x.items()} for x in (context, lists))
    parsed = tf.io.parse_example(payloads, context) if context else {}
    parsed |= tf.io.parse_sequence_example(payloads, None, lists)[1] if lists else {}
    return {name: nested(rows) for name, rows in parsed.items()}, lists.keys()


def nested(ragged):
    """As `to_list`, which takes seconds where there are thousands of rows."""
    rows = ragged.flat_values.numpy().tolist()
    for splits in reversed(ragged.nested_row_splits):
        rows = [rows[start:stop] for start, stop in itertools.pairwise(splits.numpy().tolist())]
    return rows


def flat(value):
    return value.reshape(-1).tolist() if torch.is_tensor(value) else value if isinstance(value, list) else [value]


def test_no_file_is_left_out(manifest):
    listed = {path for path, row in manifest.items() if path.startswith("tf") and row["record count"]}
    assert listed == {MNIST, BRIDGE, *(f"tfrecord/{name}" for name in [*EXAMPLES, *OTHERS])}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_give_tensorflows_values(tf, real_data, their_payloads, name):
    payloads = their_payloads(f"tfrecord/{name}")
    expected, lists = their_values(tf, payloads)
    dataset = tfr.TFRecordDataset(real_data / "tfrecord" / name)
    samples = list(dataset)
    assert len(dataset) == len(samples) == len(payloads)
    found = {
        key: [list(map(flat, sample[key])) if key in lists else flat(sample[key]) for sample in samples]
        for key in dataset.features
    }
    assert found == expected


@pytest.mark.parametrize("name", EXAMPLES)
def test_both_ways_in_give_the_same_batches(real_data, name):
    path = real_data / "tfrecord" / name
    expected = typed(list(tfr.TFRecordDataset(path, batch_size=100)))
    assert typed(list(DataLoader(tfr.TFRecordDataset(path), batch_size=100))) == expected
    assert typed(list(DataLoader(tfr.TFRecordDataset(path, transform=dict), batch_size=100))) == expected


@pytest.mark.parametrize("name", OTHERS)
def test_other_payloads_are_refused_as_examples_and_read_as_bytes(real_data, their_payloads, name):
    with pytest.raises(tfr.DataError, match=f"{OTHERS[name]}.*parse=False"):
        tfr.TFRecordDataset(real_data / "tfrecord" / name)
    assert one_batch(real_data / "tfrecord" / name, parse=False)["record"] == their_payloads(f"tfrecord/{name}")


@pytest.mark.parametrize("name", sorted({name.partition("/")[0] for name in EXAMPLES}))
def test_a_folder_reads_as_it_is(real_data, manifest, name):
    counts = [int(row["record count"] or 0) for path, row in manifest.items() if path.startswith(f"tfrecord/{name}/")]
    files = real_data / "tfrecord" / name
    if name in ("scio-iris", "tfx-taxi"):  # each has only the first shard of its series
        with pytest.raises(FileNotFoundError, match="this shard is missing"):
            tfr.TFRecordDataset(files)
        files /= "*-00000-of-*"
    assert sum(1 for _ in tfr.TFRecordDataset(files)) == sum(counts)


def their_jpeg(tf, data):
    return tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE").numpy().transpose(2, 0, 1)


def test_detection_images_decode_as_in_tensorflow(tf, real_data):
    path = real_data / "tfrecord/roboflow-chess/pieces.tfrecord"
    images = one_batch(path, {"image/encoded": tfr.Image()})["image/encoded"]
    assert np.array_equal(images, [their_jpeg(tf, data) for data in one_batch(path)["image/encoded"]])


def test_tfds_mnist_is_tensorflows_and_the_original_test_set(tf, real_data, their_payloads):
    batch = one_batch((real_data / MNIST).parent, split="test")
    expected, _ = their_values(tf, their_payloads(MNIST))
    assert batch["label"][:, None].tolist() == expected["label"]
    assert typed(batch["image"][::50, 0, ..., None])[2] == [
        tf.io.decode_png(x).numpy().tolist() for (x,) in expected["image"][::50]
    ]
    original = gzip.decompress((real_data / "mnist/t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    assert batch["image"].shape == (10_000, 1, 28, 28)
    assert sorted(image.tobytes() for image in batch["image"].numpy()) == sorted(
        original[at : at + 784] for at in range(0, len(original), 784)
    )


def test_tfds_robot_episodes_give_tensorflows_values(tf, real_data, their_payloads):
    expected, _ = their_values(tf, their_payloads(BRIDGE))
    samples = list(tfr.TFRecordDataset((real_data / BRIDGE).parent, split="train"))
    assert samples[0].keys() == expected.keys()
    for name, rows in expected.items():
        for sample, row in zip(samples, rows, strict=True):
            if "/image_" in name and name.startswith("steps"):
                assert np.array_equal(sample[name], [their_jpeg(tf, data) for data in row])
            else:
                assert flat(sample[name]) == [x.decode() if isinstance(x, bytes) else x for x in row]
    batch, steps = tfr.collate(samples), [len(row) for row in expected["steps/is_first"]]
    assert batch["steps/action"].shape == (25, max(steps), 7)
    assert batch["steps/is_first"].dtype == torch.bool
    assert plain(batch["steps/action_length"]) == steps


@pytest.mark.parametrize(("shard", "split"), [(MNIST, "train"), (BRIDGE, "val")])
def test_a_split_that_is_not_there_names_its_shard(real_data, shard, split):
    with pytest.raises(tfr.DataError, match=f"-{split}.tfrecord-00000-of-"):
        tfr.TFRecordDataset((real_data / shard).parent, split=split)
