"""python -m tests.fuzz --seconds N [--seed S] [--threads]: exits with 1 on a finding, and with 2 if it cannot run.

TORCH_TFRECORD_CPU chooses the instruction sets that are fuzzed, as it does for the package.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.sanitizers import ROOT, SOURCE, THREAD, NoSanitizers, build, environment, race_command
from tests.fuzz.targets import TARGETS

HANG_SECONDS = 120  # past the end of the run


def look_for_races(library, seed, seconds):
    print(f"Reading with threads for {seconds:g} s with seed {seed}", flush=True)
    command = race_command(library, seed, seconds)
    return int(bool(subprocess.run(command, cwd=ROOT, timeout=seconds + HANG_SECONDS).returncode))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32), help="random by default")
    parser.add_argument("--target", action="append", choices=TARGETS, help="all by default")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one saved input")
    parser.add_argument("--source", type=Path, default=SOURCE, metavar="FOLDER", help="the C files to build")
    parser.add_argument("--threads", action="store_true", help="read with threads under ThreadSanitizer instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            if arguments.threads:
                return look_for_races(build(arguments.source, Path(folder), THREAD), arguments.seed, arguments.seconds)
            library, variables = build(arguments.source, Path(folder)), environment()
        except NoSanitizers as error:
            parser.exit(2, f"{error}\n")
        command = [sys.executable, "-m", "tests.fuzz.campaign", library]
        if arguments.replay:
            return int(bool(subprocess.run([*command, arguments.replay.resolve()], cwd=ROOT, env=variables).returncode))
        latest = Path(folder, "latest")
        command += [latest, str(arguments.seed), str(arguments.seconds), *(arguments.target or TARGETS)]
        print(f"Fuzzing for {arguments.seconds:g} s with seed {arguments.seed}", flush=True)
        try:
            if not subprocess.run(
                command, cwd=ROOT, env=variables, timeout=arguments.seconds + HANG_SECONDS
            ).returncode:
                return 0
        except subprocess.TimeoutExpired:
            print("An input did not finish.", file=sys.stderr)
        if not latest.exists():
            parser.exit(2, "The fuzzer failed before its first input.\n")
        saved = shutil.copy(latest, Path(tempfile.mkdtemp(prefix="fuzz-"), "finding.txt"))
    print(f"FINDING: {saved.read_text()[:4000]}", file=sys.stderr)
    print(f"Run it again with: python -m tests.fuzz --replay {saved}", file=sys.stderr)
    return 1


sys.exit(main())
