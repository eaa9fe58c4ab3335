"""The operators. Each is a function, such as `rms_norm`, with a class beside it, `RmsNorm`.

Every function also takes the keywords `stream` and `implementation_index`.
"""

# Operators become globals of this module, and hide built-ins such as `max` and `any`. So the
# module holds no code of its own.
from infini.backends import REGISTRY as _REGISTRY
from infini.dispatch.namespace import Namespace as _Namespace

_namespace = _Namespace(_REGISTRY, globals())
__getattr__ = _namespace.get
__dir__ = _namespace.names
_REGISTRY.validate_selection()
