"""The entry point that vLLM calls to find its platform.

vLLM imports it on every machine. It stands outside `infini`, whose import connects to torch, so
that nothing of ours is loaded where vLLM has a platform of its own.
"""

import importlib.metadata
import logging
import os
from collections.abc import Callable

TESTED_VERSION = "0.36.0"
_PLATFORM = "infini.integrations.vllm.platform.InfiniPlatform"
_WARNED = "_INFINI_OPS_WARNED_OF_VLLM"
"""A server's other processes inherit this variable, and so do not warn again."""


def platform_name() -> str | None:
    """Returns the name of our platform's class, or `None` to leave vLLM as it is."""
    choice = os.environ.get("INFINI_OPS_VLLM", "").strip()
    if choice not in ("", "0", "1"):
        raise ValueError(f"INFINI_OPS_VLLM needs to be 0 or 1, got {choice!r:.80}")
    is_wanted = choice == "1" if choice else not any(map(_finds_hardware, _other_detectors()))
    if not is_wanted:
        return None
    _warn_if_untested()  # Here, since another version may not get through importing the platform.
    return _PLATFORM


def _warn_if_untested() -> None:
    from vllm import __version__ as version

    if version.partition("+")[0] != TESTED_VERSION and os.environ.get(_WARNED) != version:
        os.environ[_WARNED] = version
        logging.getLogger("vllm.infini").warning(
            f"infini-ops has been tested with vLLM {TESTED_VERSION}, and this is {version}. "
            f'If it fails, run `pip install "vllm=={TESTED_VERSION}"`.'
        )


def _other_detectors() -> list[Callable[[], str | None]]:
    """Those of vLLM, and those of other plugins, since vLLM refuses to start with two."""
    from vllm import envs, platforms

    entries = importlib.metadata.entry_points(group="vllm.platform_plugins")
    return [
        *platforms.builtin_platform_plugins.values(),
        *(
            lambda entry=entry: entry.load()()
            for entry in entries
            if entry.module != __name__
            and (envs.VLLM_PLUGINS is None or entry.name in envs.VLLM_PLUGINS)
        ),
    ]


def _finds_hardware(detect: Callable[[], str | None]) -> bool:
    try:
        return detect() is not None
    except Exception:  # vLLM also counts a detector that raises as one that found nothing.
        return False
