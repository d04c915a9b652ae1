"""The command line of a benchmark that is made of studies: functions that each return a table."""

from __future__ import annotations

import pkgutil
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.comparing import Method, add_method_options
from benchmarks.contenders import OURS
from benchmarks.figures import Row, make_parser, show
from benchmarks.processes import Hosts


def run_studies(module: str, description: str, *functions: Callable[[Hosts, Method], list[Row]]) -> None:
    studies = {study.__name__: study for study in functions}
    epilog = "studies:\n" + "\n".join(f"  {name:10}{study.__doc__}" for name, study in studies.items())
    parser = make_parser(module, description, epilog)
    parser.add_argument("studies", nargs="*", metavar="study", help="all of them if none is named")
    add_method_options(parser)
    options = parser.parse_args()
    if unknown := [name for name in options.studies if name not in studies]:
        parser.error(f"unknown study {unknown[0]!r}: choose from {', '.join(studies)}.")
    method = Method(options.repeats, options.seconds, options.retune or options.publish)
    with Hosts() as hosts:
        for name in options.studies or studies:
            rows = studies[name](hosts, method)
            packages = ["tensorflow", "tensorflow-cpu"] if any("tf.data" in column for column in rows[0]) else []
            study = f"{module.removeprefix('benchmarks.')}.{name}"
            show(options, study, studies[name].__doc__, rows, name, packages=packages)


def probe(name: str, *arguments: Any) -> Any:
    """Call a function by its name. Every host loads the benchmark's module, which so must not import a library."""
    return pkgutil.resolve_name(f"benchmarks.{name}")(*arguments)


def in_turns(hosts: Hosts, method: Method, *calls: tuple[Any, ...]) -> list[list[Any]]:
    """Return each probe's results. The probes take turns, so that a slow minute hits them all."""
    turns = [[hosts.call(OURS, probe, *call) for call in calls] for _ in range(method.repeats)]
    return list(map(list, zip(*turns, strict=True)))


def medians(runs: list[tuple[float, ...]]) -> list[float]:
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]
