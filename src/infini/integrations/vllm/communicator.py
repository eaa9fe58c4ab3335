"""Collectives over gloo. Those of a forward pass can be part of a recorded step."""

import torch
from torch import Tensor, distributed
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from infini.integrations.vllm.steps import run


class Communicator(CpuCommunicator):
    def all_reduce(self, input_: Tensor) -> Tensor:
        total = input_.contiguous()
        run(distributed.all_reduce, total, group=self.device_group)
        return total

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        parts = list(input_.new_empty(self.world_size, *input_.shape))
        run(distributed.all_gather, parts, input_.contiguous(), group=self.device_group)
        return torch.cat(parts, dim)

    # Replicas of a mixture of experts exchange batches of unequal sizes, which gloo cannot.

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        def gather(own: Tensor) -> Tensor:
            if sizes is None:
                return self.all_gather(own, dim)
            own = own.movedim(dim, 0)
            padded = own.new_zeros(max(sizes), *own.shape[1:])
            padded[: len(own)] = own
            parts = zip(self.all_gather(padded[None], 0), sizes, strict=True)
            return torch.cat([part[:size] for part, size in parts]).movedim(0, dim)

        return gather(input_) if isinstance(input_, Tensor) else list(map(gather, input_))

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        total = self.all_reduce(input_.clone())
        parts = torch.split(total, sizes or total.shape[dim] // self.world_size, dim)
        return parts[int(self.rank_in_group)].contiguous()
