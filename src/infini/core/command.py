"""Start-up checks and error messages for the `infini` command.

They are here because Python imports the package before it runs the command's own code.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from infini.core import memory

_START_BYTES = 128 * memory.MIB
"""The memory that NumPy with one BLAS thread and the command's other imports need."""


def _is_running() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module to run.
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program) == "infini"


def prepare_for_numpy() -> None:
    """Limits OpenBLAS to one thread and checks for free memory, if `ulimit` restricts memory.

    OpenBLAS maps 40 MiB for each core as it loads, and ends the process if it cannot. This applies
    only to the `infini` command and to the Python that libinfiniops starts.
    """
    is_embedded = hasattr(sys, "_infini_parent")  # libinfiniops sets this in the Python it starts.
    if memory.limit() is not None and (is_embedded or _is_running()):
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        memory.require(_START_BYTES, "to start")


def lack_of_resources(error: BaseException) -> str | None:
    """Returns the line to print if a lack of memory or of threads caused `error`, else `None`."""
    cause = memory.shortage(error)
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        cause = "cannot start a thread"
    if cause and (limit := memory.limit()) is not None:
        return f"{cause}; ulimit allows {limit // memory.MIB} MiB of memory"
    return cause


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, *memory.SYMPTOMS) as error:
        cause = error if isinstance(error, ValueError) else lack_of_resources(error)
        if cause and _is_running():
            sys.exit(f"infini: {cause}")
        raise
