"""Declares the C core, which setup.cfg cannot."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("torch_tfrecord/native/src")
# One wheel serves every Python from 3.11 on, except the free-threaded ones, which have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "torch_tfrecord.native._core",
            sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
            py_limited_api=STABLE_ABI,
            libraries=["dl"] if sys.platform == "linux" else [],  # dlopen's home before glibc 2.34
            extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-fvisibility=hidden"],
            # With no compiler the install succeeds, and the package warns that it runs on its slow reference in Python.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
