"""Describes each kind of chip as a `Platform`, and detects which platforms are present."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from infini.core import memory, settings

if TYPE_CHECKING:
    from infini.core.platform_facts import KernelLimits, Toolchain

ENTRY_POINTS = "infini.platforms"
OWN_DEVICE = "infini"
"""The torch device type that `infini.register_device` adds."""
EXTENSION = "DLPack device 12"
"""The name of DLPack's extension device. torch and `find` take it to mean the device of whichever
plugin has registered PrivateUse1."""
PLATFORMS: dict[str, "Platform"] = {}
"""The platforms that we ship. `known` also has those that other packages add."""

_NO_CHIPS = ("cpu", "meta", OWN_DEVICE)
_TORCH_DEVICES = ("hpu", "ipu", "maia", "mps", "mtia", "ve", "xla")
"""The accelerator device types that are built into torch and have no `Platform` here."""
_NEUWARE_HEADER = "neuware_halves.h"


class Platform:
    """A kind of chip. A package adds one by naming it in an `infini.platforms` entry point.

    Args:
        name: What `infini.link`, `--device` and `infini info` call it.
        device_type: The `type` of its torch devices.
        plugin: The module whose import teaches torch that device.
        detect: Takes `torch`, and says whether it is this platform's build. It is needed where
            the device type is another platform's too, as `cuda` is.
        limits: What Triton kernels may ask of the chip, under the keys `tile`, `max_row`, `warps`,
            `max_programs`, `shared_memory` and `lacks`.
        toolchain: Its SDK, for linked C++ functions, under the keys `home_variable`,
            `default_home`, `late_includes` and `forced_header`.
        stream_attribute: Where a stream has its raw handle, if not in `<device_type>_stream`.
        storage_constructor: The name, within the plugin, of its function that makes a storage from
            an address, a device and a number of bytes.
        private_format: Takes a tensor, and returns 0 if its strides describe its memory, and
            otherwise the number of its format.
    """

    plugin: str | None = None
    detect: Callable[[Any], object] | None = None
    stream_attribute: str | None = None
    storage_constructor: str | None = None
    private_format: Callable[[Any], int] | None = None

    def __init__(
        self,
        name: str,
        *,
        device_type: str,
        plugin: str | None = None,
        detect: Callable[[Any], object] | None = None,
        limits: Mapping[str, object] | None = None,
        toolchain: Mapping[str, object] | None = None,
        stream_attribute: str | None = None,
        storage_constructor: str | None = None,
        private_format: Callable[[Any], int] | None = None,
    ) -> None:
        from infini.core import platform_facts as facts

        rule = 'lower-case letters, digits, "_" and "-", beginning with a letter'
        self.name = facts.text("name", name, rule, _is_name)
        rule = 'the type of a torch device, such as "acme": letters and "_", with no number'
        self.device_type = facts.text("device_type", device_type, rule, _is_device_type)
        if plugin is not None:
            facts.dotted_name("plugin", plugin, 'the name of a module, such as "torch_acme"')
        if stream_attribute is not None:
            rule = "the name of an attribute"
            facts.text("stream_attribute", stream_attribute, rule, str.isidentifier)
        if storage_constructor is not None:
            rule = 'a name within `plugin`, such as "_C.storage_from_pointer"'
            facts.dotted_name("storage_constructor", storage_constructor, rule)
            if plugin is None:
                facts.refuse("storage_constructor", "a `plugin` to be found in", plugin)
        for parameter, function in (("detect", detect), ("private_format", private_format)):
            if function is not None and not callable(function):
                facts.refuse(parameter, "a function of one argument", function, TypeError)
        if private_format is not None and device_type == "cuda":
            # The launcher reads CUDA tensors without Python, so it could not call the function.
            facts.refuse("private_format", "a `device_type` of the plugin's own", device_type)

        self.plugin, self.detect = plugin, detect
        self.stream_attribute = stream_attribute
        self.storage_constructor, self.private_format = storage_constructor, private_format
        self._limits, self._toolchain = limits, toolchain
        # Reading the cached properties validates and copies the two dicts.
        _ = self.limits, self.toolchain
        if device_type in _NO_CHIPS:
            facts.refuse("device_type", "to be an accelerator's", device_type)
        if name in _NO_CHIPS:
            facts.refuse("name", "to be none of " + ", ".join(_NO_CHIPS), name)
        self._check_against(PLATFORMS)

    @functools.cached_property
    def limits(self) -> "KernelLimits":
        from infini.core import platform_facts

        return platform_facts.limits({} if self._limits is None else self._limits)

    @functools.cached_property
    def toolchain(self) -> "Toolchain | None":
        from infini.core import platform_facts

        if self._toolchain is None:
            return None
        return platform_facts.toolchain(self._toolchain, [_NEUWARE_HEADER])

    def __repr__(self) -> str:
        return f"Platform({self.name!r}, device_type={self.device_type!r})"

    def _check_against(self, rows: Mapping[str, "Platform"]) -> None:
        """Raises `ValueError` if this platform clashes with one in `rows`.

        `find` accepts both names and device types, so one word must not stand for two chips.
        """
        from infini.core.platform_facts import refuse

        for row in list(rows.values()):
            if row is self:
                continue
            if self.name in (row.name, row.device_type):
                refuse("name", f"to differ from the name and device type of {row}", self.name)
            if self.device_type == row.name != row.device_type:
                refuse("device_type", f"to differ from the name of {row}", self.device_type)
            if self.device_type == row.device_type and not (self.detect or row.detect):
                refuse("detect", f"a function that tells its torch from that of {row}", None)


def _is_name(text: str) -> bool:
    word = text.replace("-", "_")
    return text.isascii() and word.isidentifier() and text.islower() and text[0].isalpha()


def _is_device_type(text: str) -> bool:
    return text.isascii() and text.replace("_", "").isalpha()


def _npu_format(tensor: Any) -> int:
    """Returns the number of an Ascend tensor's private format, or 0 if its format is plain.

    torch_npu itself treats NCHW, NHWC, ND and NCDHW as plain.
    """
    number = int(sys.modules["torch_npu"].get_npu_format(tensor))
    return 0 if number in (0, 1, 2, 30) else number


def _unchecked(
    name: str, device_type: str, limits: object = None, toolchain: object = None, **facts: object
) -> Platform:
    """Makes one of our own platforms without the checks, which would slow `import infini`."""
    row = object.__new__(Platform)
    vars(row).update(facts, name=name, device_type=device_type)
    vars(row).update(_limits=limits, _toolchain=toolchain)
    return row


def _ship(name: str, device_type: str, **facts: object) -> Platform:
    return PLATFORMS.setdefault(name, _unchecked(name, device_type, **facts))


_LARGE = {"tile": 2048, "max_row": 16384, "warps": (1, 2, 4, 8, 16), "max_programs": 2**31 - 1}
_MEDIUM = {**_LARGE, "max_row": 8192, "warps": (1, 2, 4, 8)}
_FEW_THREADS = {"max_programs": 2**22 - 1}  # HIP and SYCL count a launch's threads in 32 bits.
_NO_FLOAT64 = {"lacks": ("float64",)}

CPU = _ship("cpu", "cpu", limits={**_LARGE, "shared_memory": 99 << 10})
_ship(
    "iluvatar",
    "cuda",
    detect=lambda torch: getattr(torch, "corex", False),
    limits={**_MEDIUM, **_NO_FLOAT64, "tile": 1024},
)
_ship("metax", "cuda", detect=lambda torch: getattr(torch.version, "maca", 0), limits=_MEDIUM)
_ship(
    "hygon",
    "cuda",
    detect=lambda torch: hasattr(torch, "__hcu_version__"),
    limits={**_LARGE, **_FEW_THREADS},
)
_ship("amd", "cuda", detect=lambda torch: torch.version.hip, limits={**_LARGE, **_FEW_THREADS})
_ship(
    "nvidia",
    "cuda",
    limits={**_LARGE, "shared_memory": 99 << 10},
    toolchain={"home_variable": "CUDA_HOME", "default_home": "/usr/local/cuda"},
)
_ship(
    "cambricon",
    "mlu",
    plugin="torch_mlu",
    limits={**_NO_FLOAT64, "tile": 8192, "warps": (1,)},
    toolchain={
        "home_variable": "NEUWARE_HOME",
        "default_home": "/usr/local/neuware",
        # The folder with Neuware's half types also has a `stddef.h` that GCC cannot read.
        "late_includes": "lib/clang/*/include",
        "forced_header": _NEUWARE_HEADER,
    },
)
_ship(
    "ascend",
    "npu",
    plugin="torch_npu",
    limits={
        "tile": 2048,
        "max_row": 4096,
        "warps": (4,),
        "lacks": ("float64", "uint8", "uint16", "uint32", "uint64"),
    },
    storage_constructor="_C._construct_storage_from_data_pointer",
    private_format=_npu_format,
)
_ship("moore", "musa", plugin="torch_musa", limits={**_NO_FLOAT64, "max_programs": 2**31 - 1})
_ship(
    "intel",
    "xpu",
    limits={**_MEDIUM, **_FEW_THREADS, **_NO_FLOAT64, "tile": 1024},
    stream_attribute="sycl_queue",
)


class Device(NamedTuple):
    type: str
    number: int

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.number}"


HOST = Device("cpu", 0)

_added: dict[str, Platform] = {}
_has_all_rows = False
_unlisted: dict[str, Platform] = {}
"""Placeholder platforms for the torch devices that no known platform describes."""
_on_device: dict[str, Platform | None] = {}
"""The platform of each device type. Only answers that cannot change are kept."""


def known() -> Mapping[str, Platform]:
    """Returns every platform by its name, whether or not the platform is present."""
    global _has_all_rows
    if not _has_all_rows:
        from infini.core import plugins

        _has_all_rows |= plugins.load_entry_points(ENTRY_POINTS, _add)
    return {**PLATFORMS, **_added}


def _add(row: object) -> None:
    if not isinstance(row, Platform):
        raise TypeError(f"it needs to name an infini.Platform, got {row!r:.80}")
    if row is not PLATFORMS.get(row.name) and row is not _added.get(row.name):
        row._check_against(_added)
        _added.setdefault(row.name, row)


def is_listed(platform: Platform) -> bool:
    """Whether the platform was declared, and is not a placeholder for an unknown torch device."""
    return platform is not _unlisted.get(platform.name)


def has_limits(platform: Platform) -> bool:
    """Whether the platform declares Triton limits, which implies that Triton supports the chip."""
    return platform._limits is not None


def find(name: str) -> Platform | None:
    """Returns the platform with this name or torch device type, or `None` if it is not present."""
    if name in _NO_CHIPS:
        return CPU if name == "cpu" else None
    if platform := _on_device.get(name):
        return platform
    if name == EXTENSION:
        found = (row for row in each_present() if row.device_type == _private_use())
        return _remember(name, next(found, None), _has_all_rows)
    rows = known()
    device_type = rows[name].device_type if name in rows else name
    platform = _detect(device_type) or _find_unlisted(device_type)
    return platform if platform and name in (device_type, platform.name) else None


def _remember(name: str, platform: Platform | None, is_final: bool) -> Platform | None:
    if is_final:
        _on_device[name] = platform
    return platform


def _detect(device_type: str) -> Platform | None:
    """Returns the known platform that matches this device type in the installed torch, if any."""
    from infini.core import plugins

    if device_type in _on_device:
        return _on_device[device_type]
    is_final = _has_all_rows
    rows = [row for row in known().values() if row.device_type == device_type]
    rows = [row for row in rows if _is_expected(row)]
    if not rows or not _import_torch():
        return None
    try:
        rows = [row for row in rows if _has_plugin(row)]
        platform = _choose(rows) if rows and _is_available(device_type) else None
    except plugins.HalfImported:
        return None
    return _remember(device_type, platform, is_final)


def _is_expected(row: Platform) -> bool:
    """Whether to try loading the platform. A built-in one whose plugin is not installed is skipped
    without a warning, since most machines lack those plugins."""
    if row.plugin is None or row.name not in PLATFORMS:
        return True
    return bool(sys.modules.get(row.plugin) or importlib.util.find_spec(row.plugin))


def _import_torch() -> Any:
    """Imports and returns torch, or returns `None` if it is not installed."""
    if not importlib.util.find_spec("torch"):
        return None
    memory.require_for_torch()
    return importlib.import_module("torch")


def _has_plugin(row: Platform) -> bool:
    from infini.core import plugins

    def load() -> bool:
        importlib.import_module(row.plugin or "torch")
        if row.plugin and not hasattr(sys.modules["torch"], row.device_type):
            raise RuntimeError(f"it does not register torch.{row.device_type}")
        return True

    return bool(plugins.attempt(f"{row.plugin}, the plugin of {row.name}", row.plugin, load))


def _is_available(device_type: str) -> bool:
    from infini.core import plugins

    module = getattr(sys.modules["torch"], device_type, None)
    ask = getattr(module, "is_available", lambda: module is not None)
    return bool(plugins.attempt(f"the device {device_type}", None, ask))


def _choose(rows: list[Platform]) -> Platform | None:
    from infini.core import plugins

    def fits(row: Platform) -> object:
        what, torch = f"the platform {row.name}, whose `detect` fails", sys.modules["torch"]
        return plugins.attempt(what, None, lambda: row.detect is None or bool(row.detect(torch)))

    # Vendors' `detect` functions go first, because a vendor's build may also pass one of ours. For
    # example, any build on HIP passes AMD's.
    rows = sorted(rows, key=lambda row: (row.detect is None, row.name in PLATFORMS))
    chosen = [row for row in rows if row.name == override()]
    return next(iter(chosen or filter(fits, rows)), None)


def _private_use() -> str:
    torch = sys.modules.get("torch")
    return torch._C._get_privateuse1_backend_name() if torch else ""


def _find_unlisted(device_type: str) -> Platform | None:
    """Returns a placeholder platform for an available torch device that no platform describes.

    A miss is not cached, because a plugin may be imported at any time.
    """
    if not _is_device_type(device_type):
        return None
    if all(row.device_type != device_type for row in PLATFORMS.values()):
        _import_torch()  # Importing torch also imports the plugins that ask to be autoloaded.
    if not _private_use() or device_type not in (_private_use(), *_TORCH_DEVICES):
        return None
    if not _is_available(device_type):
        return None
    row = _unlisted.setdefault(device_type, _unchecked(device_type, device_type))
    return _remember(device_type, row, _has_all_rows)


def override() -> str:
    """Returns the name of the platform that `INFINI_OPS_PLATFORM` forces, or "" if it is unset."""
    name = settings.cuda_platform()
    if name and name not in known():
        raise ValueError(f"INFINI_OPS_PLATFORM needs one of {', '.join(known())}, got {name!r}")
    return name


def each_present() -> Iterator[Platform]:
    """Yields the platforms that are present. The CPU comes first, and needs no import to find."""
    yield CPU
    listed = dict.fromkeys(row.device_type for row in known().values() if row is not CPU)
    yield from filter(None, map(find, listed))
    others = (name for name in (_private_use(), *_TORCH_DEVICES) if name not in listed)
    yield from filter(None, map(find, others))


def present() -> list[Platform]:
    return list(each_present())


def accepted_names() -> list[str]:
    return list(dict.fromkeys(name for row in present() for name in (row.name, row.device_type)))


def device_count(platform: Platform) -> int:
    module = getattr(_import_torch(), platform.device_type, None)
    return int(getattr(module, "device_count", lambda: 1)())


def forget() -> None:
    """Forgets what was detected, for tests that change which devices torch has."""
    _on_device.clear()
