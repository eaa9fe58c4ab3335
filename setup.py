"""Builds the launcher. Everything else is declared in pyproject.toml."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

LAUNCHER = Path("src/infini/runtime/extension")

setup(
    ext_modules=[
        Extension(
            "infini.runtime._launcher",
            sources=sorted(map(str, LAUNCHER.glob("*.c"))),
            depends=sorted(map(str, LAUNCHER.glob("*.h"))),
            include_dirs=[numpy.get_include()],
            libraries=["dl", "m", "pthread"],
            extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-fwrapv", "-fvisibility=hidden"],
        )
    ]
)
