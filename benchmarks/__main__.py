"""Measure torch_tfrecord beside its peers. The tables go to stdout and progress to stderr."""

from __future__ import annotations

import argparse

from benchmarks import report
from benchmarks.comparing import Method, add_method_options, compare, log, prepare
from benchmarks.contenders import CONTENDERS
from benchmarks.packages import version
from benchmarks.processes import Hosts
from benchmarks.tiny import TINY
from benchmarks.workloads import DATA, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"The data is written once, to {DATA}. Set TORCH_TFRECORD_BENCH_DATA to keep it elsewhere.",
    )
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-c", "--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--slow-peers", action="store_true", help="run peers also where they are far behind tf.data")
    parser.add_argument("--prepare", action="store_true", help="only write the workloads' data")
    add_method_options(parser)
    parser.add_argument("--publish", action="store_true", help="retune, and rewrite the tables and chart in docs/")
    options = parser.parse_args()
    if options.publish and not report.can_publish():
        parser.error(f"--publish needs the marks <!-- summary --> and <!-- table -->, both closed, in {report.PAGE}.")
    if options.publish and TINY:
        parser.error("--publish needs the full sizes: unset TORCH_TFRECORD_BENCH_TINY.")
    workloads = [WORKLOADS[name] for name in options.workloads]
    if options.prepare:
        with Hosts() as hosts:
            for workload in workloads:
                prepare(hosts, workload, index=True)
        return

    contenders = [CONTENDERS[name] for name in options.contenders]
    if absent := [entry.name for entry in contenders if entry.package and not version(entry.package)]:
        if options.publish:
            parser.error(f"Not installed: {', '.join(absent)}. Run `make bench`, or name the other contenders with -c.")
        print(f"Left out, because they are not installed: {', '.join(absent)}.\n")
        contenders = [entry for entry in contenders if entry.name not in absent]
    # A published figure must not rest on settings that were chosen on a busy machine.
    method = Method(options.repeats, options.seconds, options.retune or options.publish)
    results = []
    try:
        with Hosts() as hosts:
            for workload in workloads:
                entered = [entry for entry in contenders if options.slow_peers or workload.name not in entry.slow_on]
                if TINY and results:  # every reader on every workload would take minutes
                    entered = entered[:1]
                results += compare(hosts, [workload], entered, method)
    finally:
        # A failure in one workload should not cost the figures of those before it.
        if results:
            print(report.table(results), report.summary(results), sep="\n\n")
    if not results:
        parser.error("None of these contenders reads any of these workloads.")
    if options.publish:
        report.publish(results)
    elif not version("matplotlib"):
        print("\nThe chart is left out, because matplotlib is not installed.")
    elif any(result.contender.decodes for result in results):
        report.draw_chart(results, DATA / "speed.png")
        log(f"The chart is {DATA / 'speed.png'}")


if __name__ == "__main__":
    main()
