"""The experimental torch device `infini`: a pure-Python PrivateUse1 backend over host memory."""

import threading

import torch
from torch.utils import backend_registration

from infini.core.platforms import OWN_DEVICE

_LOCK = threading.Lock()


def register() -> None:
    with _LOCK:
        owner = torch._C._get_privateuse1_backend_name()
        if owner == OWN_DEVICE and getattr(torch, owner).__name__.startswith(f"{__name__}."):
            return
        has_kernels = torch._C._dispatch_has_kernel_for_dispatch_key(
            "aten::empty_strided", "PrivateUse1"
        )
        if owner != "privateuseone" or has_kernels or hasattr(torch, owner):
            raise RuntimeError(
                "register_device: torch has one slot for an added device, PrivateUse1, and the "
                f"plugin of the device {owner!r} has taken it"
            )
        set_up = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
        if set_up is None or not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            raise RuntimeError(
                f"register_device: needs torch 2.13 or later, got {torch.__version__}"
            )

        from infini.integrations.device import fallback, kernels, runtime, storages

        set_up(OWN_DEVICE, runtime)
        storages.install()
        fallback.install(kernels.KERNELS, kernels.COMPOSITES)
