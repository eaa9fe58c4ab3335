"""Plans the elementwise formulas that `infini.operator` declares."""

from typing import Any

from infini.backends.triton import mapping
from infini.backends.triton.planners import Planner
from infini.backends.triton.program import Program
from infini.core.contract import Definition
from infini.core.errors import Declined
from infini.dispatch.definitions import UsersFormula


def planner(definition: Definition) -> Planner | None:
    if not isinstance(definition, UsersFormula):
        return None

    def plan(program: Program, /, **arguments: Any) -> None:
        *operands, out = arguments.values()
        graph = definition.graph(operands)
        if graph.reductions:
            raise Declined("a formula with reductions has a kernel only on the CPU")
        mapping.map_graph(program, graph, out, operands)

    return Planner(plan, in_place=[parameter.name for parameter in definition.signature])
