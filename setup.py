"""Builds the runtime with its launcher. Everything else is declared in pyproject.toml."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

RUNTIME = Path("src/infini/runtime")

setup(
    ext_modules=[
        Extension(
            "infini.runtime._launcher",
            sources=sorted(map(str, RUNTIME.glob("*/*.c"))),
            depends=sorted(map(str, RUNTIME.glob("*/*.h"))),
            include_dirs=[numpy.get_include()],
            libraries=["dl", "m", "pthread"],
            extra_compile_args=[
                "-std=gnu11",
                "-O3",
                "-Wall",
                "-fwrapv",
                "-fno-plt",
                "-fvisibility=hidden",
            ],
        )
    ]
)
