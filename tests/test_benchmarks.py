"""Every benchmark runs once at a tiny size, so that none can break unseen, and the docs show what it publishes."""

import argparse
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import __main__ as comparison, figures, report
from benchmarks.comparing import Result
from benchmarks.contenders import CONTENDERS
from benchmarks.measuring import Timing
from benchmarks.processes import Memory
from benchmarks.studies import run_studies
from benchmarks.workloads import WORKLOADS
from tests.conftest import ROOT

PROGRAMS = sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if '__name__ == "__main__"' in path.read_text())
ARGUMENTS = {"mixing": ["{folder}"], "startup": ["--shards", "50", "--runs", "1"]}
TABLE = re.compile(r"^\|( ?--- ?\|)+\n\|.*\d", re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The data folder, with a few images in CIFAR-10's format and a compiler that does not spend time on optimising."""
    folder = tmp_path_factory.mktemp("benchmarks")
    for name, count in ("data_batch_1.bin", 64), ("test_batch.bin", 10):
        (np.arange(count, dtype=np.uint8) % 10).repeat(1 + 3072).tofile(folder / name)
    (folder / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0 -g0\n')
    (folder / "cc").chmod(0o755)
    return folder


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_benchmark_prints_its_table(program, folder):
    arguments = [argument.format(folder=folder) for argument in ARGUMENTS.get(program, [])]
    command = [sys.executable, "-m", f"benchmarks.{program}".removesuffix(".__main__"), *arguments]
    variables = {"TORCH_TFRECORD_BENCH_TINY": "1", "TORCH_TFRECORD_BENCH_DATA": str(folder), "CC": str(folder / "cc")}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert TABLE.search(result.stdout), result.stdout
    # The data file names its columns as the program does. Where it has only a bound, the name says so.
    prefix = "readers" if program == "__main__" else program
    studies = [study for name, study in figures.load().items() if name.partition(".")[0] == prefix]
    columns = {name for study in studies for row in study["figures"] for name in row}
    assert columns
    printed = {cell.strip() for cell in result.stdout.split("|")}
    assert columns <= printed | {f"{cell}, at most" for cell in printed}, result.stdout


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """Publishing goes to a copy of the page and the data file."""
    monkeypatch.setattr(figures, "FILE", shutil.copyfile(figures.FILE, tmp_path / "performance.json"))
    monkeypatch.setattr(report, "PAGE", shutil.copyfile(report.PAGE, tmp_path / "performance.md"))
    monkeypatch.setattr(report, "CHART", tmp_path / "performance.png")
    return tmp_path


def test_the_pages_table_is_what_the_data_file_gives():
    assert set(report.published()) == set(WORKLOADS)
    assert (
        report.MARKED.search(report.PAGE.read_text(encoding="utf-8"))[0] == f"\n{report.summary(report.published())}\n"
    )


def test_the_data_file_says_how_each_study_was_run_and_names_no_earlier_release():
    text = figures.FILE.read_text(encoding="utf-8")
    assert text == figures.dump(figures.load())
    assert not figures.UNPUBLISHED.search(text)
    for name, study in figures.load().items():
        assert all(study[key] for key in ("about", "command", "hardware", "versions", "figures")), name


def test_publishing_a_workload_rewrites_its_figures_and_keeps_the_rest(docs, monkeypatch):
    def result(name, *rates):
        timings = [Timing(rate, 1e-6, 0.1) for rate in rates]
        return Result(WORKLOADS["csv"], CONTENDERS[name], {}, Memory(10**6, 3 * 10**6), timings)

    drawn = []
    monkeypatch.setattr(report, "draw_chart", lambda workloads, path: drawn.append(workloads))
    before, old_page = figures.load(), report.PAGE.read_text(encoding="utf-8").splitlines()
    results = [result("default", 6000, 8000, 9000), result("release", 1, 1, 1), result("tf.data", 2000, 4000, 3000)]
    options = {"repeats": 3, "slow_peers": False, "contenders": list(CONTENDERS)}
    report.publish(results, argparse.Namespace(program="python -m benchmarks", **options))

    after, page = figures.load(), report.PAGE.read_text(encoding="utf-8").splitlines()
    assert [name for name in after if after[name] != before[name]] == ["readers.csv"]
    assert after["readers.csv"]["command"] == "python -m benchmarks -w csv --retune -r 3"
    assert not figures.UNPUBLISHED.search(figures.FILE.read_text(encoding="utf-8"))
    changed = [line for line, old in zip(page, old_page, strict=True) if line != old]
    assert changed == ["| CSV of 17 numbers | 8,000 | tf.data, 3,000 | 3.00x |  |"]
    assert drawn == [report.published()]


@pytest.mark.parametrize("names", [["aliased"], list(WORKLOADS)], ids=["one", "all"])
def test_the_chart_is_drawn_from_the_data_file(names, tmp_path):
    pytest.importorskip("matplotlib")
    report.draw_chart({name: report.published()[name] for name in names}, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_study_is_saved_only_with_publish_and_keeps_the_others(docs, monkeypatch):
    def maps(hosts, method):
        """A stand-in."""
        return figures.table(["Time, s", "Empty", "Release 1.1.0, s", "Floor"], [[1.5, None, 3.0, "0.5x"]])

    before = figures.load()
    monkeypatch.setattr(sys, "argv", ["overheads"])
    run_studies("benchmarks.overheads", "", maps)
    assert figures.load() == before

    monkeypatch.setattr(sys, "argv", ["overheads", "--publish", "-r", "5"])
    run_studies("benchmarks.overheads", "", maps)
    after = figures.load()
    assert after == before | {"overheads.maps": after["overheads.maps"]}
    assert after["overheads.maps"]["command"] == "python -m benchmarks.overheads maps -r 5"
    assert after["overheads.maps"]["figures"] == [{"Time, s": 1.5}]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda monkeypatch: monkeypatch.setattr(figures, "TINY", True), "needs the full sizes"),
        (lambda monkeypatch: figures.FILE.write_text("{"), "cannot read"),
        (lambda monkeypatch: report.PAGE.write_text("# Performance"), "needs the marks"),
        (lambda monkeypatch: sys.argv.extend(["-c", "default"]), "must include default and tf.data"),
    ],
)
def test_publishing_is_refused_before_anything_is_measured(spoil, message, docs, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--publish"])
    monkeypatch.setattr(comparison, "Hosts", None)
    spoil(monkeypatch)
    with pytest.raises(SystemExit):
        comparison.main()
    assert message in capsys.readouterr().err
