"""The back ends, each a `Backend` of `infini.core.registry`, and the registry that finds them."""

from infini.core import settings
from infini.core.registry import Registry, import_modules
from infini.core.selection import Selection

import_modules("infini.contracts")
REGISTRY = Registry(
    __name__, Selection(settings.selected_operators(), settings.selected_torch_operators())
)
