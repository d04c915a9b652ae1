"""Pillow, imagecodecs and protobuf are imported only for data that needs them, and not in a decoding thread."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.conftest import ROOT

pytestmark = pytest.mark.skipif(tfr.backend() != "native", reason="the reference back end parses with protobuf")

NUMBERS = """
import sys, torch
before = set(sys.modules)
import torch_tfrecord as tfr

declared = {"label": "int64", "tokens": tfr.VarLen("int64")}
for files, features in ("indexed-*", None), ("bare", None), ("bare", declared):
    assert len(list(tfr.TFRecordDataset(f"{sys.argv[1]}/{files}", features, batch_size=2, threads=2))) == 2
assert len(list(tfr.CSVDataset(f"{sys.argv[1]}/table.csv"))) == 2
try:
    list(tfr.TFRecordDataset(f"{sys.argv[1]}/bare", {"label": "float32"}, threads=2))
except tfr.FeatureError:
    print([name for name in set(sys.modules) - before if name.startswith(("PIL", "imagecodecs", "google.protobuf"))])
"""

UNPICKLED = """
import pickle, sys, threading
import torch_tfrecord as tfr

def note_import(event, arguments):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        print(arguments[0])

sys.addaudithook(note_import)
features = pickle.load(sys.stdin.buffer)
print(len(list(tfr.TFRecordDataset(sys.argv[1], features, batch_size=1, threads=2))), sys.argv[2] in sys.modules)
"""

FORKED = """
import os, sys, threading, time
from torch_tfrecord.features.images import import_libraries

def dawdle(event, arguments):
    if event == "import" and arguments[0] == "PIL.Image":
        importing.set()
        time.sleep(0.2)

importing = threading.Event()
sys.addaudithook(dawdle)
threading.Thread(target=import_libraries).start()
importing.wait()
if os.fork() == 0:
    print(hasattr(sys.modules["torch_tfrecord.features.image_files"], "open_picture"), flush=True)
    os._exit(0)
os.wait()
"""


def run(program, *arguments, given=b""):
    done = subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT, input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_numbers_and_csv_need_none_of_them(tmp_path):
    samples = [{"label": number, "tokens": np.arange(number)} for number in range(4)]
    tfr.write_shards(tmp_path / "indexed", samples)
    with tfr.TFRecordWriter(tmp_path / "bare") as writer:
        for sample in samples:
            writer.write(sample)
    (tmp_path / "table.csv").write_text("a,b\n1,x\n2,y\n")
    assert run(NUMBERS, tmp_path) == "[]"


@pytest.mark.parametrize(("spec", "module"), [(tfr.Image(), "PIL.Image"), (tfr.Serialized("uint8"), "google.protobuf")])
def test_an_unpickled_spec_leaves_no_import_to_the_threads(tmp_path, spec, module):
    tfr.write_shards(tmp_path / "data", [{"a": np.zeros((3, 8, 8), np.uint8)}] * 20, features={"a": spec})
    (tmp_path / "data.index.json").unlink()  # its specs would be made anew
    assert run(UNPICKLED, tmp_path / "data-*", module, given=pickle.dumps({"a": spec})) == "20 True"


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_fork_waits_for_a_thread_that_imports_pillow():
    assert run(FORKED) == "True"
