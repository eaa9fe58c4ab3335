"""Which target a processor gets."""

from types import SimpleNamespace

import pytest

from infini.jit import processor
from infini.jit.targets import TARGETS, host_targets, supported

AVX2 = "sse3 ssse3 sse4.1 sse4.2 popcnt cx16 sahf avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"


def names(targets):
    return [target.name for target in targets]


def on_machine(monkeypatch, architecture, **libc):
    library = SimpleNamespace(**libc)
    ctypes = SimpleNamespace(CDLL=lambda _: library, c_long=int, c_ulong=int)
    monkeypatch.setattr("platform.machine", lambda: architecture)
    monkeypatch.setattr(processor, "ctypes", ctypes)


def test_features_decide_the_target():
    features = {*AVX2.split(), "avx512f"}
    assert names(supported("x86_64", features)) == ["avx2", "x86-64"]
    assert names(supported("x86_64", features | {"avxvnni"})) == ["avx-vnni", "avx2", "x86-64"]
    assert names(supported("x86_64", features - {"f16c"} | {"avxvnni"})) == ["x86-64"]


def test_of_x86_only_amd_takes_the_bfloat16_dot():
    intel = TARGETS["avx512-bf16"].features
    assert supported("x86_64", intel)[0].name == "avx512-vnni"
    assert supported("x86_64", intel | {"sse4a"})[0].name == "avx512-bf16"


@pytest.mark.parametrize(
    ("cap", "status", "best"), [("", 0, "amx"), ("", -1, "vnni"), ("avx2", 0, "vnni")]
)
def test_amx_is_left_out_if_linux_refuses_it(monkeypatch, cap, status, best):
    features = dict.fromkeys(TARGETS["avx512-amx"].features, True)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: features)
    on_machine(monkeypatch, "x86_64", syscall=lambda *request: status)
    monkeypatch.setenv("INFINI_OPS_CPU", cap)
    assert host_targets.__wrapped__()[0].name == f"avx512-{best}"


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "midr", "best"),
    [
        (0xFF, 0, "0x00000000410fd034", "neon"),
        (0xFF | 1 << 20, 0, "0x00000000413fd0c1", "neon-dotprod"),
        (~0 ^ 1 << 20, ~0, "0x00000000411fd401", "neon"),
        (~0, 1 << 13, "0x00000000411fd401", "neon-i8mm"),
        (~0, 1 << 14, "0x00000000411fd401", "neon-dotprod"),
        (~0, 3 << 13, "0x00000000411fd401", "neon-bf16"),
        (~0, 3 << 13, None, "neon-bf16"),
        (~0, 3 << 13, "0x00000000611f0330", "neon-i8mm"),
    ],
)
def test_linux_says_what_an_arm_core_has(monkeypatch, tmp_path, hwcap, hwcap2, midr, best):
    if midr:
        (tmp_path / "regs/identification").mkdir(parents=True)
        (tmp_path / "regs/identification/midr_el1").write_text(f"{midr}\n")
    monkeypatch.setattr(processor, "_CPU", tmp_path)
    on_machine(monkeypatch, "aarch64", getauxval=lambda entry: {16: hwcap, 26: hwcap2}[entry])
    found = names(host_targets.__wrapped__())
    assert (found[0], found[-1]) == (best, "neon")
