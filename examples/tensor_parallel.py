"""A gated MLP split across processes. Each holds a slice of the weights, and one sum joins them.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py [RESULT.pt]
"""

import sys

import torch
from torch import distributed

import infini.ops as ops


def make_problem():
    """The same in every process. A real model would load only its own slice."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (8, 256), "gate": (700, 256), "up": (700, 256), "down": (256, 700)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: tensor if name == "x" else tensor / 16 for name, tensor in tensors.items()}


def mlp(x, gate, up, down):
    return ops.linear(ops.mul(ops.silu(ops.linear(x, gate)), ops.linear(x, up)), down)


def main():
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    x, gate, up, down = make_problem().values()

    # Rows of `gate` and `up`, and the columns of `down` that match. The views are not copied.
    y = mlp(x, *(w.tensor_split(ranks, axis)[rank] for w, axis in ((gate, 0), (up, 0), (down, 1))))
    distributed.all_reduce(y)

    if rank == 0:
        error = (y - mlp(x, gate, up, down)).abs().max()
        print(f"{ranks} ranks differ from one process by at most {error:.1e}")
        if len(sys.argv) > 1:
            torch.save(y, sys.argv[1])
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
