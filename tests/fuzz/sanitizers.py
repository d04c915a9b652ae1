"""Building the C core with gcc's sanitizers, and starting a Python that can load it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "torch_tfrecord" / "native" / "src"
_FLAGS = "-O1 -g -shared -fPIC -fvisibility=hidden -fno-omit-frame-pointer -fno-sanitize-recover=all"
ADDRESS, THREAD = "address,undefined", "thread"
_RUNTIMES = {ADDRESS: "libasan.so", THREAD: "libtsan.so"}


class NoSanitizers(Exception):
    pass


def runtime(sanitizer=ADDRESS):
    ask = ["gcc", f"-print-file-name={_RUNTIMES[sanitizer]}"]
    path = subprocess.run(ask, capture_output=True, text=True).stdout.strip() if shutil.which("gcc") else ""
    if not os.path.isabs(path):
        raise NoSanitizers("The fuzzer needs gcc with libasan, libubsan and libtsan.")
    return path


def build(source, folder, sanitizer=ADDRESS):
    runtime(sanitizer)
    library = folder / "_core.abi3.so"
    options = [
        *_FLAGS.split(),
        f"-fsanitize={sanitizer}",
        "-DPy_LIMITED_API=0x030B0000",
        f"-I{sysconfig.get_path('include')}",
    ]
    if subprocess.run(["gcc", *options, *sorted(source.glob("*.c")), "-o", library]).returncode:
        raise NoSanitizers("The C core does not build with the sanitizers.")
    return library


def environment():
    return os.environ | {
        "LD_PRELOAD": runtime(),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",  # the interpreter never frees all that it holds
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide an overrun of a small buffer
        "TORCH_TFRECORD_BACKEND": "reference",
    }


def race_command(library, seed, seconds):
    """ThreadSanitizer needs its memory at fixed addresses, and is loaded into Python alone."""
    variables = [
        f"LD_PRELOAD={runtime(THREAD)}",
        "TSAN_OPTIONS=halt_on_error=1 report_thread_leaks=0",
        "TORCH_TFRECORD_BACKEND=native",
    ]
    python = [sys.executable, "-m", "tests.fuzz.races", library, str(seed), str(seconds)]
    return ["setarch", "--addr-no-randomize", "env", *variables, *python]
