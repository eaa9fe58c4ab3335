"""Has the host's Python compile an emulated one's kernels, since LLVM is slow under QEMU."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from infini.jit import compiler
from infini.jit.exclusive import exclusive

compile_here = compiler.object_code


def use(python, checkout):
    """For this process only. Its children, forked or not, compile for themselves."""
    owner = os.getpid()
    server = subprocess.Popen(
        [python, __file__],
        env={**os.environ, "PYTHONPATH": str(Path(checkout, "src"))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    @exclusive
    def object_code(module, target):
        if os.getpid() == owner:
            _send((module, target), server.stdin)
            if code := pickle.load(server.stdout):
                return code
        return compile_here(module, target)

    compiler.object_code = object_code


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _serve():
    while sys.stdin.buffer.peek():
        module, target = pickle.load(sys.stdin.buffer)
        try:
            code = compile_here(module, target)
        except RuntimeError:  # The client meets the error for itself.
            code = None
        _send(code, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
