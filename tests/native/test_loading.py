import os
import pickle
import subprocess
import sys

import pytest

from torch_tfrecord import proto

WITHOUT_CORE = "import sys; sys.modules['torch_tfrecord.native._core'] = None; "
ASK = "import torch_tfrecord as tfr; print(tfr.backend())"
EXCHANGE = """
ours = proto.Example(features={"feature": {"a": {"int64_list": {"value": [1, -1]}}}})
theirs = tf.train.Example.FromString(ours.SerializeToString())
assert theirs.features.feature["a"].int64_list.value == [1, -1]
assert proto.Example.FromString(theirs.SerializeToString()) == ours
"""


def run(code, backend=""):
    variables = os.environ | {"TORCH_TFRECORD_BACKEND": backend}
    return subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(("asked", "given"), [("", "native"), ("native", "native"), ("Reference", "reference")])
def test_the_variable_chooses_the_back_end(asked, given):
    pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built")
    result = run(ASK, asked)
    assert (result.stdout.strip(), result.stderr) == (given, "")


def test_without_the_core_the_reference_runs_and_says_so_once():
    result = run(WITHOUT_CORE + ASK)
    assert result.stdout.strip() == "reference"
    assert result.stderr.count("RuntimeWarning: torch_tfrecord was installed without its C core") == 1


def test_a_back_end_that_cannot_be_had_is_an_error():
    assert "ImportError: torch_tfrecord was installed without its C core" in run(WITHOUT_CORE + ASK, "native").stderr
    assert 'must be "native" or "reference"' in run(ASK, "fast").stderr


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_the_messages_load_before_and_after_tensorflows(tf, order):
    imports = ["from torch_tfrecord import proto", "import tensorflow as tf"][::order]
    result = run("\n".join([*imports, EXCHANGE]))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", proto.__all__)
def test_a_message_has_tensorflows_fields_and_pickles(tf, name):
    def fields(cls):
        return [(f.name, f.number, f.type, f.message_type and f.message_type.full_name) for f in cls.DESCRIPTOR.fields]

    ours = getattr(proto, name)
    assert fields(ours) == fields(getattr(tf.train, name))
    assert pickle.loads(pickle.dumps(ours())) == ours()
