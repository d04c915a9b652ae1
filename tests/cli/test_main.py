import functools
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import fsspec
import pytest
import tqdm
from PIL import Image

import torch_tfrecord as tfr
from tests.support import encode, write_numbered

COMMAND = Path(sysconfig.get_path("scripts"), "torch-tfrecord")
READERS = ("inspect", "head", "verify", "index")


def test_no_subcommand_imports_torch(tmp_path):
    (tmp_path / "photos" / "cat").mkdir(parents=True)
    Image.new("RGB", (4, 4)).save(tmp_path / "photos" / "cat" / "1.png")
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    lines = ["convert images photos out", "convert csv table.csv rows", "inspect out --images sheet.png"]
    lines += [f"{name} out" for name in READERS]
    program = f"""
import sys
from torch_tfrecord.cli.main import main
assert not any(main(line.split()) for line in {lines!r})
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_installed_command_gives_its_version():
    assert subprocess.check_output([COMMAND, "--version"], text=True) == f"torch-tfrecord {tfr.__version__}\n"


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [COMMAND, "head", write_numbered(tmp_path, [5])]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert result.returncode == 141
    assert "Error" not in result.stderr


def test_a_terminal_that_lacks_a_character_gets_an_escape(tmp_path):
    (tmp_path / "a.txt").write_text("猫\n", encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"\u732b" in subprocess.check_output([COMMAND, "head", tmp_path / "a.txt"], env=environment)


@pytest.mark.parametrize("command", [[], *([name] for name in READERS), ["convert"], ["convert", "csv"]])
def test_help(run, command):
    result = run(*command, "--help")
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("usage: torch-tfrecord")


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("", "COMMAND"),
        ("tail x", "invalid choice"),
        ("head", "FILES"),
        ("head -n -1 part-000", "0 or more"),
        ("head --storage-options [] part-000", "JSON object"),
        ("head --encoding klingon part-000", "klingon"),
        ("head --delimiter ; part-000", "--delimiter is for --format csv"),
        ("head --format csv --delimiter ab part-000", "one ASCII character"),
        ("verify --format fixed part-000", "--record-bytes"),
        ("inspect --images part-000 part-000", "PNG file to write"),
        ("index -o part-000 part-000", ".json"),
        ("convert csv a.csv part-000", "is a file"),
    ],
)
def test_misuse_is_one_line_and_status_2(run, tmp_path, monkeypatch, line, told):
    write_numbered(tmp_path, [2])
    monkeypatch.chdir(tmp_path)
    result = run(*line.split())
    assert result.status == 2
    assert told in result.error
    assert (tmp_path / "part-000").read_bytes() == encode("tfrecord", range(2))


@pytest.mark.parametrize("command", READERS)
def test_no_match_is_one_line_and_status_1(run, tmp_path, command):
    result = run(command, tmp_path / "no\x1b[2J\nsuch-*")
    assert result.status == 1
    assert r"no\x1b[2J\nsuch-*" in result.error


@pytest.mark.parametrize("command", ["inspect", "head", "index"])
def test_a_failed_download_is_named_as_one(run, tmp_path, command):
    (tmp_path / "train.tfrecord").write_text("<!DOCTYPE html><title>404</title>")
    assert "HTML" in run(command, tmp_path).error
    assert os.listdir(tmp_path) == ["train.tfrecord"]


def test_an_error_says_which_flag_stands_for_an_argument(run, tmp_path):
    (tmp_path / "a.csv").write_text("20,4,setosa,versicolor,virginica\n" + "1.5,2.5,3.5,4.5,0\n" * 20)
    assert "skip_rows= is --skip-rows" in run("head", tmp_path).error
    assert run("head", tmp_path, "--skip-rows", 1, "--names", "x,y,z,w,label", "-n", 1, "--json").json["y"] == 2.5


def test_content_outranks_a_name(run, tmp_path):
    (tmp_path / "a.csv").write_bytes(encode("tfrecord", range(3)))
    (tmp_path / "b.tfrecord").write_bytes(encode("csv", range(3)))
    assert run("inspect", tmp_path / "a.csv", "--json").json["format"] == "TFRecord, Example"
    assert "--format" in run("inspect", tmp_path / "b.tfrecord").error
    assert run("inspect", tmp_path / "b.tfrecord", "--format", "csv", "--json").json["records"] == 3


def test_ctrl_c_is_status_130(run, monkeypatch):
    def interrupt(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch_tfrecord.cli.head.run", interrupt)
    assert run("head", "x") == (130, "", "")


def test_a_traceback_can_be_asked_for(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TFRECORD_TRACEBACK", "1")
    with pytest.raises(tfr.DataError):
        run("head", tmp_path / "none")


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("verify part-000", "Verifying"),
        ("index part-000", "Indexing"),
        ("inspect part-000", "Reading"),
        ("convert csv a.csv out", "Converting"),
    ],
)
def test_progress_shows_only_on_a_terminal(run, tmp_path, monkeypatch, line, label):
    write_numbered(tmp_path, [2])
    (tmp_path / "a.csv").write_bytes(encode("csv", range(3)))
    monkeypatch.chdir(tmp_path)
    bar = tqdm.tqdm
    monkeypatch.setattr(tqdm, "tqdm", functools.wraps(bar)(lambda **options: bar(**options | {"delay": 0})))
    assert run(*line.split()).err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert label in run(*line.split()).err


def test_remote_shards(run, tmp_path):
    folder = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{folder}/a": encode("tfrecord", range(5))})
    assert run("verify", folder, "--json").json["records"] == 5
    assert run("head", folder, "-n", 1, "--json").json["id"] == 0
    assert run("inspect", folder, "--json").json["records"] is None
    assert run("inspect", folder, "--json").json["shards"][0]["compression"] == "none"
    assert run("inspect", folder, "--all", "--json").json["records"] == 5
    assert run("index", folder, "--output", tmp_path / "a.index.json").status == 0
    assert len(tfr.TFRecordDataset(folder, index=tmp_path / "a.index.json")) == 5
    assert run("verify", folder, "--index", tmp_path / "a.index.json", "--json").json["indexes"]
    assert run("index", folder).status == 0
    assert len(tfr.TFRecordDataset(folder)) == 5
