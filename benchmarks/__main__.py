"""Measure torch_tfrecord beside its peers. The tables go to stdout and progress to stderr.

TensorFlow writes 8 shards for each workload. benchmarks/workloads.py gives their sizes, shuffle buffers and batch
sizes, and benchmarks/content.py their values: images have the spectrum of photographs, tokens follow Zipf's law,
lists of ids have a heavy tail, and integers take one to four bytes. benchmarks/contenders/ has each library's pipeline
and the settings that are tried for it. In "batch mode" our dataset has `batch_size=`, and torch's loader has
`batch_size=None`. In "DataLoader batches" it is the other way round.

A peer's setting is judged by the best of three trials, and gets no further trial once it is 40% behind. Tracing and
starting workers count only towards the first batch. The spread is the range of the rates over their median. The ratio
to the fastest peer is the median of the ratios in each turn, and the ratio to tf.data is that of the medians. Memory is
the peak of heap and shared memory, workers included, with shared pages counted once.

--publish retunes the peers, replaces the measured workloads in the data file, and makes the performance page's table
and chart from that file.
"""

from __future__ import annotations

from benchmarks import report
from benchmarks.comparing import Method, add_method_options, compare, log, prepare
from benchmarks.contenders import CONTENDERS
from benchmarks.figures import make_parser, markdown
from benchmarks.packages import version
from benchmarks.processes import Hosts
from benchmarks.tiny import TINY
from benchmarks.workloads import DATA, WORKLOADS


def main() -> None:
    epilog = f"The data is written once, to {DATA}. Set TORCH_TFRECORD_BENCH_DATA to keep it elsewhere."
    parser = make_parser("benchmarks", __doc__, epilog)
    parser.add_argument("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("-c", "--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--slow-peers", action="store_true", help="run peers also where they are far behind tf.data")
    parser.add_argument("--prepare", action="store_true", help="only write the workloads' data")
    add_method_options(parser)
    options = parser.parse_args()
    if options.publish and not report.can_publish():
        parser.error(f"--publish needs the marks <!-- table --> and <!-- /table --> in {report.PAGE}.")
    if options.publish and not {"default", "tf.data"} <= set(options.contenders):
        parser.error("--publish replaces all of a workload's figures, so -c must include default and tf.data.")
    if options.publish and not version("matplotlib"):
        parser.error("--publish needs matplotlib for the chart. Run `make bench`, which installs it.")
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
        for name, rows in report.tabulate(results).items():
            print(f"{WORKLOADS[name].title}\n\n{markdown(rows)}\n")
    if not results:
        parser.error("None of these contenders reads any of these workloads.")
    if options.publish:
        report.publish(results, options)
    elif not version("matplotlib"):
        print("The chart is left out, because matplotlib is not installed.")
    elif any(result.contender.is_peer for result in results):
        report.draw_chart(report.tabulate(results), DATA / "speed.png")
        log(f"The chart is {DATA / 'speed.png'}")


if __name__ == "__main__":
    main()
