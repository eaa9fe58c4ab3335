"""Compares what slot 8 refuses with what a linked slot is spared, on spoilt calls.

    python -m tests.backends.aten.agreement [OPERATOR...]

prints each call on which they disagree. Run it on a new release of torch, and correct the tables
at the end of `exceptions`.
"""

import ast
import math
import re
import sys
import warnings
from unittest import mock

import torch

from infini import ops
from infini.backends import REGISTRY
from infini.backends.aten.derived import rehearsal
from infini.dispatch.planner import Planner
from infini.runtime import _launcher
from infini.runtime.plan import Work
from tests.backends.aten import mutations, samples

# These would only make the runs long, or large.
_HUGE = re.compile(r"\d{8}|e\+|inf|64 axes")
_ABOUT_VALUES = re.compile(
    "without overflow|ZeroDivision|singular|positive-definite|converge|is zero|infs or NaNs"
    "|full rank|INTERNAL ASSERT.*BatchLinearAlgebra|p_in >= 0|between 0 and 1|q values must"
    "|multinomial distribution|all elements of std|'is_target' is out of range"
    r"|`residuals` needs .* got \(0,\)"
)


class _Checking(Planner):
    def choose(self, call):
        call.contract.check_for_providers(call)
        return 16, Work(function=call.verifier())


def checker(name):
    """An operator that makes a linked slot's checks, and then does nothing."""
    return _launcher.Operator(_Checking(REGISTRY, REGISTRY.contract(name)))


def _refusal(function, arguments):
    try:
        function(*samples.copied(arguments).values())
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return error
    return None


def _calls(name):
    for signature, valid, _ in samples.overloads(name):
        yield signature, "valid", valid
        for keys, label, change in mutations.mutations_of(signature, valid, also_outputs=True):
            is_index = label.startswith("all") and "polynomial" not in name
            if not _HUGE.search(label) or (is_index and isinstance(valid[keys[0]], torch.Tensor)):
                changed = {key: change(valid[key]) for key in keys}
                yield signature, f"{' and '.join(keys)}: {label}", valid | changed


def disagreements(name):
    """Each call is also checked as if it were large, and with any output shape that it asks for."""
    for signature, label, arguments in _calls(name):
        outputs = [parameter.name for parameter in signature if parameter.type == "out"]
        for _ in range(len(outputs) + 1):
            refusal = _refusal(getattr(ops, name), arguments)
            may_pass = rehearsal.lacks_kernel(refusal) or _ABOUT_VALUES.search(str(refusal))
            for limit in (rehearsal.SMALL_CALL, 0):
                with mock.patch.object(rehearsal, "SMALL_CALL", limit):
                    ours = _refusal(checker(name), arguments)
                if ours and not refusal:
                    yield f"{name}/{len(signature)} {label} is valid, but: {ours}"
                elif refusal and not ours and not may_pass:
                    yield f"{name}/{len(signature)} {label} passes at {limit}, but: {refusal}"
            wanted = re.search(r"`(\w+)` needs shape (\([\d, ]*\))", str(refusal))
            shape = ast.literal_eval(wanted[2]) if wanted else ()
            if not wanted or wanted[1] not in outputs or math.prod(n or 1 for n in shape) > 10**5:
                break
            arguments = {**arguments, wanted[1]: arguments[wanted[1]].new_zeros(shape)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for operator in sys.argv[1:] or samples.RUNNABLE:
        for line in disagreements(operator):
            print(line.partition("\n")[0], flush=True)
