"""Describes this machine, for `infini info` and for benchmark reports."""

import importlib.metadata
import platform
import re
from pathlib import Path

import infini
from infini import jit
from infini.core import dtypes
from infini.core.errors import is_installed


def processor() -> str:
    try:
        description = Path("/proc/cpuinfo").read_text()
    except OSError:
        description = ""
    fields = dict(re.findall(r"^(\w[\w ]*?)\s*: (.*)$", description, re.MULTILINE))
    name = fields.get("model name", platform.machine())
    # Add the model numbers, as virtual machines often give only a brand, and Arm no name at all.
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.split()[-1]} {fields[key]}" for key in keys if key in fields)
    return f"{name} ({numbers})" if numbers else name


def describe() -> dict[str, object]:
    target = jit.current_target()
    lanes = target.lanes(dtypes.float32)
    packages = ["infini-ops", "llvmlite", "numpy", *filter(is_installed, ["torch"])]
    return {
        "processor": processor(),
        "vectors": f"{target.name}, {8 * target.vector_bytes} bits ({lanes} float32 lanes)",
        "threads": infini.get_num_threads(),
        "versions": ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages),
    }
