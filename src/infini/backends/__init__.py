"""The back ends, each a `Backend`, and the registry that finds them."""

from infini.core import settings
from infini.dispatch import preference
from infini.dispatch.registry import Backend, Registry, import_modules
from infini.dispatch.selection import Selection

import_modules("infini.contracts")


def load() -> list[Backend]:
    return import_modules(__name__)


REGISTRY = Registry(
    load, Selection(settings.selected_operators(), settings.selected_torch_operators())
)
EVERYTHING = Registry(load, Selection())
"""For users' operators and for references, which no selection leaves out."""
preference.put_in_force(preference.parse(settings.preferred_slots(), REGISTRY.known_names))
