"""Turns blocks of routes into jobs, each of which is a list of routes to one expert."""

from typing import Generic

from infini import jit
from infini.backends.cpu.drivers.generics import TensorT
from infini.backends.cpu.drivers.planners import check_rule
from infini.backends.cpu.drivers.program import Program
from infini.contracts.quantized import Routing
from infini.core.dtypes import int64, uint8
from infini.core.tensor import Tensor
from infini.jit import Array, Struct, Value


class Schedule(Struct, Generic[TensorT]):
    jobs: TensorT
    """One row per job: its expert, its start in `routes`, and its route count, 0 if unused."""
    routes: TensorT
    is_reached: TensorT
    """For each route, whether it belongs to a job."""

    def job(self: "Schedule[Array]", number: Value) -> tuple[Value, Array, Value]:
        """Returns a job's expert, its routes and their count. It is called inside a kernel."""
        start = self.jobs[number, 1]
        return self.jobs[number, 0], self.routes.shifted(start), self.jobs[number, 2]


def schedule(program: Program, routing: Routing, job_size: int) -> Schedule[Tensor]:
    """Adds a step that builds the jobs, and fails if the routing is invalid. Adjacent blocks of one
    expert are merged, so that its weights are read once for up to `job_size` routes."""
    size, count = routing.block_size, routing.routes
    blocks = min(routing.expert_ids.size, jit.ceil_div(routing.sorted_token_ids.size, size))
    made = Schedule(
        program.buffer(int64, (min(count, blocks + count // job_size), 3)),
        program.buffer(int64, (count,)),
        program.buffer(uint8, (count,)),
    )
    program.run(_schedule, 1, *routing, made, job_size, cost=count + blocks)
    return made


@check_rule.register
def _check_routing(rule: Routing, program: Program) -> None:
    schedule(program, rule, max(rule.routes, 1))


@jit.kernel
def _schedule(
    task: Value,
    entries: Array,
    block_experts: Array,
    lengths: Array,
    size: Value,
    routes: Value,
    experts: Value,
    made: Schedule[Array],
    job_size: Value,
) -> None:
    length = jit.index(lengths.load_once(0))
    capacity = jit.minimum(entries.shape[0], block_experts.shape[0] * size)
    _require((length >= 0) & (length <= capacity))
    for route in jit.loop(routes):
        made.is_reached[route] = 0
    for job in jit.loop(made.jobs.shape[0]):
        made.jobs[job, 2] = 0

    last_job, last_expert, listed = jit.Variable(-1), jit.Variable(-1), jit.Variable(0)

    def add(route: Value, expert: Value) -> None:
        _require(route >= 0)
        _require(made.is_reached[route].equals(0))
        made.is_reached[route] = 1
        is_full = made.jobs[jit.maximum(last_job.value, 0), 2].equals(job_size)
        with jit.when(expert.differs(last_expert.value) | is_full):
            last_job.value += 1
            last_expert.value = made.jobs[last_job.value, 0] = expert
            made.jobs[last_job.value, 1] = listed.value
        made.jobs[last_job.value, 2] += 1
        made.routes[listed.value] = route
        listed.value += 1

    for block in jit.loop(jit.ceil_div(length, size)):
        expert = jit.index(block_experts.load_once(block))
        _require((expert >= -1) & (expert < experts))
        place = jit.Variable(block * size)
        end = jit.select(expert < 0, 0, jit.minimum(place.value + size, entries.shape[0]))
        for _ in jit.loop_while(lambda: place.value < end):  # noqa: B023 - Called at once.
            route = jit.index(entries.load_once(place.value))
            with jit.when(route < routes):
                add(route, expert)
            place.value = jit.select(route < routes, place.value + 1, end)


def _require(condition: Value) -> None:
    with jit.when(~condition):
        jit.fail()
