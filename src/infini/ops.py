"""The operators. Each is a function, such as `rms_norm`, with a class beside it, `RmsNorm`.

Every function also takes the keywords `stream` and `implementation_index`.
"""

# Operators become globals of this module, where they shadow built-ins such as `max` and `any`. For
# that reason the module's logic lives in `Namespace`.
from infini.backends import REGISTRY as _REGISTRY
from infini.dispatch.namespace import Namespace as _Namespace

_namespace = _Namespace(_REGISTRY, globals())
__getattr__ = _namespace.get
__dir__ = _namespace.names
_REGISTRY.validate_selection()
