"""The operators as `torch.ops.infini.*`, for autograd, `torch.compile` and `torch.export`."""

NAME = "infini"
TWINS = "infini_views"
