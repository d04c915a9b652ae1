"""A study's figures: how they are printed, and how they are kept in the data file.

The data file maps each study's name to what it measures, the command that repeats it, the hardware, the versions,
the commit and its figures. The figures are a list of rows, and the name of each column gives its unit.
"""

from __future__ import annotations

import argparse
import json
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.contenders import CORES
from benchmarks.packages import version
from benchmarks.tiny import TINY
from benchmarks.workloads import REPOSITORY

Row: TypeAlias = dict[str, Any]
FILE = REPOSITORY / "docs" / "reference" / "performance.json"
# These columns are for developers. A floor is a target, and the docs compare with no earlier release.
UNPUBLISHED = re.compile(r"Floor|1\.1\.0")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[Row]:
    """Name each row's cells. A cell is text, a rounded number, or None if it is empty."""
    return [dict(zip(header, cells, strict=True)) for cells in rows]


def markdown(rows: list[Row]) -> str:
    header = list(rows[0])
    lines = [header, ["---"] * len(header), *([_text(row[name]) for name in header] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def make_parser(module: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m {module}",
        description=description,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--publish", action=_Publish, help=f"put the figures in {FILE.name}, in the docs")
    parser.set_defaults(program=parser.prog)
    return parser


def command(options: argparse.Namespace, *arguments: str) -> str:
    """Return the command that repeats a study. It is not taken from `sys.argv`, which may hold local paths."""
    words = [options.program, *arguments]
    if "repeats" in options:
        words.append(f"-r {options.repeats}")
    if getattr(options, "seconds", 1) != 1:
        words.append(f"-s {options.seconds}")
    return " ".join(words)


def show(
    options: argparse.Namespace, study: str, about: str, rows: list[Row], *arguments: str, packages: Iterable[str] = ()
) -> None:
    """Print a study's figures under the first line of `about`, and save them if --publish was given."""
    about = about.partition("\n")[0]
    print(f"{about}\n\n{markdown(rows)}\n", flush=True)
    if options.publish:
        save(study, about, command(options, *arguments), rows, packages)


def load() -> dict[str, Any]:
    return json.loads(FILE.read_text(encoding="utf-8"))


def save(study: str, about: str, command: str, rows: list[Row], packages: Iterable[str] = ()) -> None:
    """Replace one study in the data file, and keep the others."""
    versions = {name: found for name in ("torch", *packages) if (found := version(name))}
    entry = {
        "about": about,
        "command": command,
        "hardware": f"{CORES} cores of {_processor()}",
        "versions": {"Python": platform.python_version(), **versions},
        "commit": _commit(),
        "figures": [
            {name: cell for name, cell in row.items() if cell is not None and not UNPUBLISHED.search(name)}
            for row in rows
        ],
    }
    FILE.write_text(dump(load() | {study: entry}), encoding="utf-8")


def dump(studies: dict[str, Any]) -> str:
    """Return JSON with one line for each row, so that it reads like a table and has small diffs."""
    entries = []
    for name, study in studies.items():
        facts = "".join(f"    {_json(key)}: {_json(value)},\n" for key, value in study.items() if key != "figures")
        rows = ",\n".join(f"      {_json(row)}" for row in study["figures"])
        entries.append(f'  {_json(name)}: {{\n{facts}    "figures": [\n{rows}\n    ]\n  }}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


class _Publish(argparse.Action):
    """A flag that is refused before anything is measured, if the figures could not be published."""

    def __init__(self, **options: Any) -> None:
        super().__init__(nargs=0, default=False, **options)

    def __call__(self, parser: argparse.ArgumentParser, options: argparse.Namespace, *_: Any) -> None:
        if TINY:
            parser.error("--publish needs the full sizes: unset TORCH_TFRECORD_BENCH_TINY.")
        try:
            load()
        except (OSError, ValueError) as error:
            parser.error(f"--publish cannot read {FILE}: {error}")
        options.publish = True


def _text(cell: Any) -> str:
    if cell is None:
        return ""
    return str(cell) if isinstance(cell, str | bool) else f"{cell:,}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()


def _commit() -> str | None:
    if not (REPOSITORY / ".git").exists():
        return None
    return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=REPOSITORY, text=True).strip()
