"""The operators of recurrent layers.

`recurrence` is the one kernel of the gated delta rule and the selective scan, and `rules` says
how they differ. Every token goes through the same arithmetic, with no chunked form of the rule. So
no bit depends on how a sequence is cut into calls.
"""

from infini.backends.cpu.kernels.recurrent import conv as conv
from infini.backends.cpu.kernels.recurrent import norm as norm
from infini.backends.cpu.kernels.recurrent import operators as operators
