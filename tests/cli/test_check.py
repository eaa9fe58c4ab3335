"""`infini check` as a vendor meets it: on providers that are right, wrong, idle and broken."""

import ctypes
import re
import signal
import sys

import numpy as np
import pytest
import torch

import infini
from infini import samples
from infini.backends import REGISTRY
from infini.backends.aten import derived
from infini.backends.linked import providers, resolution
from infini.cli import main
from infini.cli.commands import check
from infini.contracts.marlin import BLOCK_VALUES, Block
from infini.core import dtypes
from infini.core.contract import CONTRACTS
from infini.samples import aten
from infini.samples.aten.judges import JUDGES
from tests.support.processes import run_python
from tests.support.torch_providers import checked, unlinked_afterwards, wrong_verdicts  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
SLOT = ("--slot", "20")


def link(operator, **keywords):
    return infini.link(operator, platform="cpu", slot=20, **keywords)


def failures(*arguments):
    status, report = checked(*arguments, *SLOT)
    messages = [case["message"] for case in report["cases"] if case["status"] == "failed"]
    assert status == bool(messages)
    return messages


def only_float32(input, out):
    return None if "float32" in str(input.dtype) and out.dtype == input.dtype else "[b]only f32"


@pytest.mark.parametrize(
    "name",
    [
        *("sin", "isneginf", "gcd", "amax", "mode", "nonzero", "fft_irfft", "linalg_eig"),
        *("linalg_eigh", "svd", "geqrf", "nll_loss_forward", "stack", "cudnn_convolution"),
    ],
)
def test_torch_passes_and_a_provider_that_is_idle_or_slightly_wrong_fails(name):
    assert not wrong_verdicts(name)


def test_every_overload_of_every_derived_operator_has_cases():
    for name in sorted(derived.names() - aten.NEED_ANOTHER_LAYOUT - {"set"}):  # One form is empty.
        contract = REGISTRY.contract(name)
        assert samples.has_cases(contract)
        dtype = dtypes.float32 if name.endswith("_mm") else contract.tested_dtypes[-1]
        given = {tuple(case.arguments) for case in samples.cases(contract, dtype)}
        assert given == {tuple(p.name for p in form) for form in contract.signatures}, name


def test_cases_are_seeded_and_leave_the_global_generator_alone():
    contract, state = REGISTRY.contract("normal"), torch.get_rng_state()
    first, second = ([c.arguments for c in samples.cases(contract, dtypes.float32)] for _ in "12")
    np.testing.assert_equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_other_signs_are_right_too():
    @link("linalg_svd", tensors="torch")
    def svd(A, U, S, Vh):
        left, values, right = torch.linalg.svd(A)
        for out, result in ((U, -left), (S, values), (Vh, -right)):
            out.copy_(result)

    assert not failures("linalg_svd")


@pytest.mark.parametrize(
    ("name", "given", "right", "wrong"),
    [
        ("normal", {"mean": 1, "std": 2}, ("normal", 1, 2), ("normal", 1, 2.5)),
        ("random", {"from": 3, "to": 9}, ("integers", 3, 9), ("integers", 3, 8)),
        ("bernoulli", {"input": 0.25}, ("binomial", 1, 0.25), ("binomial", 1, 0.3)),
    ],
)
def test_draws_are_judged_by_their_distribution(name, given, right, wrong):
    def judge(seed, method, *parameters):
        draws = getattr(np.random.default_rng(seed), method)(*parameters, (127, 131))
        JUDGES[name](given, [draws], 0)

    for seed in range(20):
        judge(seed, *right)
    with pytest.raises(AssertionError, match="distribution is off"):
        judge(0, *wrong)


def test_a_multinomial_that_ignores_its_weights_fails():
    def drawn(weights):
        generator = torch.Generator().manual_seed(0)
        return {"out": weights.multinomial(3, given["replacement"], generator=generator).numpy()}

    _, *large = samples.cases(REGISTRY.contract("multinomial"), dtypes.float32)
    for case in large:
        given = case.arguments
        case.judge(drawn(torch.from_numpy(given["input"])))
        with pytest.raises(AssertionError, match="distribution is off"):
            case.judge(drawn(torch.ones(given["input"].shape)))


def as_flat(array, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(array.ctypes.data))


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (lambda size: size, None),
        (lambda size: -(-size // 8) * 8, "bytes outside `out` were written"),
        (lambda size: size if size < 16 else size // 4 * 4, "`out` is wrong in"),
    ],
    ids=["right", "whole vectors", "no tail"],
)
def test_tails(count, message):
    @link("neg", tensors="numpy", declines=only_float32)
    def neg(input, out):
        as_flat(out, count(out.size))[:] = -as_flat(input, count(out.size))

    found = failures("neg")
    assert all(message in text for text in found)
    assert bool(found) == bool(message)


def test_a_provider_that_ignores_the_strides_that_it_claims():
    @link("neg", tensors="numpy", strided=["input"], declines=only_float32)
    def neg(input, out):
        out.reshape(-1)[:] = -as_flat(input, input.size)

    assert failures("neg")[0].startswith("with padded torch tensors: AssertionError")


def test_a_provider_that_ignores_the_dtype_of_its_output():
    @link("sin", tensors="numpy", declines=lambda input: only_float32(input, input))
    def sin(input, out):
        as_flat(out, out.size)[:] = np.sin(input).reshape(-1)

    assert failures("sin") == [
        "AssertionError: output in float16: 24 bytes outside `out` were written"
    ]


def test_a_provider_that_takes_only_torch_tensors_without_saying_so():
    link("relu")(lambda input, out: torch.clamp(input, min=0, out=out))
    (message, *_) = failures("relu")
    assert message.startswith("with dense NumPy arrays: TypeError")
    assert 'link it with tensors="torch"' in message


def test_a_provider_that_changes_an_input():
    link("neg", tensors="torch")(lambda input, out: out.copy_(input.neg_()))
    assert "the input `input` is wrong" in failures("neg")[0]


@pytest.mark.parametrize("is_right", [True, False])
def test_an_operator_that_has_no_slot_8(is_right, monkeypatch):
    monkeypatch.setattr(check, "LAYOUTS", ["dense"])

    def unpacked(words, bits):
        fields = words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1
        return fields.flatten(-2)

    @link("moe_wna16_marlin_gemm", tensors="torch")
    def multiply(
        a, b_q_weight, b_bias_or_none, b_scales, b_zeros_or_none, sorted_token_ids, expert_ids,
        topk_weights, mul_topk_weights, top_k, size_k, size_n, out,
    ):  # fmt: skip
        bits = 2 * b_q_weight.shape[-1] // size_n
        rows, columns = map(
            list, zip(*map(Block(bits, False).source, range(BLOCK_VALUES)), strict=True)
        )
        blocks = torch.zeros(len(b_q_weight), size_k // 16, size_n // 64, 16, 64).long()
        blocks[..., rows, columns] = unpacked(b_q_weight, bits).unflatten(-1, (-1, BLOCK_VALUES))
        codes = blocks.transpose(2, 3).reshape(*b_scales.shape[:2], -1, size_n)
        zeros = (
            2 ** (bits - 1)
            if b_zeros_or_none is None
            else unpacked(b_zeros_or_none, bits)[:, :, None]
        )
        weights = ((codes - zeros) * b_scales[:, :, None].float()).flatten(1, 2)
        for place, route in enumerate(sorted_token_ids.tolist()):
            if route < len(out):
                expert = expert_ids[place // 16] * is_right
                row = a[route // top_k].float() @ weights[expert]
                row += 0 if b_bias_or_none is None else b_bias_or_none[expert]
                out[route] = row * (topk_weights.view(-1)[route] if mul_topk_weights else 1)

    assert len(failures("moe_wna16_marlin_gemm")) == (0 if is_right else 6)


def test_a_slot_chooses_its_operators_legacy_names_included():
    link("relu", tensors="numpy")(lambda input, out: np.copyto(out, np.maximum(input, 0)))
    link("neg", tensors="torch")(lambda input, out: out.copy_(-input))
    status, report = checked(*SLOT)
    assert status == 0
    assert {(case["operator"], case["slot"], case["status"]) for case in report["cases"]} == {
        (name, 20, "passed") for name in ("neg", "relu", "relu_infinilm")
    }


def test_the_default_run_adds_only_operators_with_a_linked_slot(monkeypatch):
    link("neg")(lambda input, out: None)
    slots, asked, contract = {}, set(), REGISTRY.contract
    monkeypatch.setattr(check, "_check", lambda c, chosen, *_: slots.update({c.name: chosen}))
    monkeypatch.setattr(REGISTRY, "contract", lambda name: asked.add(name) or contract(name))
    checked()
    assert slots.keys() == {*CONTRACTS, "neg"} - {"moe_wna16_marlin_gemm"}
    assert slots["neg"] == [8, 20]
    assert asked & derived.names() - CONTRACTS.keys() == {"neg"}


def test_a_named_aten_operator_is_checked_in_slot_8():
    status, report = checked("sin", "hspmm", "cudnn_convolution")
    assert status == 0
    assert {(c["operator"], c["slot"], c["status"]) for c in report["cases"]} == {
        ("sin", 8, "passed")
    }
    assert [row["operator"] for row in report["not_checked"]] == ["hspmm", "cudnn_convolution"]


def test_reasons_for_declining_are_shown_as_they_are(capsys):
    link("neg", tensors="torch", declines=only_float32)(lambda input, out: out.copy_(-input))
    link("sin", declines=lambda input: "[/red] never")(lambda input, out: None)
    assert main(["check", *SLOT]) == 0
    output = capsys.readouterr().out
    assert "neg, slot 20 declines: [b]only f32 (12)\n" in output
    assert re.search(r"sin, slot 20 is not checked: it declines .*: \[/red] never \(17\)\n", output)
    assert output.endswith("4 passed, 29 declined, 0 failed; slots not checked: 1\n")


def test_empty_cases_alone_check_nothing():
    link("silu", declines=lambda input: "too few" if all(input.shape) else None)(lambda out: None)
    status, report = checked("silu", *SLOT)
    assert {case["status"] for case in report["cases"]} == {"passed", "declined"}
    assert (status, [row["slot"] for row in report["not_checked"]]) == (1, [20])
    assert checked("silu")[0] == 0  # No slot was asked for.


def test_a_slot_that_cannot_be_loaded_fails(monkeypatch, capsys):
    def refuse(provider):
        raise providers.Inactive("the glue does not compile:\nerror: no such type")

    link("relu")(lambda input, out: None)
    monkeypatch.setattr(resolution, "function", refuse)
    assert main(["check", "relu_infinilm", *SLOT]) == 1
    output = capsys.readouterr().out
    assert "slot 20 cannot be loaded: the glue does not compile:\nerror: no such type\n" in output
    assert output.endswith("0 passed, 0 declined, 1 failed\n")


@pytest.mark.parametrize(
    ("path", "status", "reason"),
    [("libm.so.6", 1, "does not export"), ("/no/such/libacme.so", 0, "libacme.so")],
)
def test_an_inactive_provider_is_listed(path, status, reason, capsys):
    library = infini.Library("acme", path=path)
    link("neg", library=library, symbol="acmeNeg(float*)", returns="int")(lambda neg, out: None)
    for names in ([], ["neg"]):
        assert main(["check", *names, *SLOT]) == 1
        assert re.search(f"^neg, slot 20 is inactive: .*{reason}", capsys.readouterr().out)
    assert checked("neg")[0] == status
    assert checked("sin")[1]["inactive"] == []


def test_a_shipped_provider_whose_library_is_absent_is_not_listed(monkeypatch):
    monkeypatch.setattr(resolution, "resolve", lambda _: resolution.Resolution(None, "absent"))
    monkeypatch.setattr(check, "_check", lambda *_: None)
    status, report = checked("silu")
    assert (status, report["inactive"]) == (0, [])


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("softmax", lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
        ("sigmoid", lambda x: x.exp() / (1 + x.exp())),
        ("silu", lambda x: x * x.exp() / (1 + x.exp())),
        ("tanh", lambda x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1)),
    ],
)
def test_a_formula_that_overflows_fails(name, formula):
    link(name, tensors="torch", declines=lambda input: input.dtype != torch.float32)(
        lambda input, out: out.copy_(formula(input))
    )
    status, report = checked(name, *SLOT)
    failed = [case for case in report["cases"] if case["status"] == "failed"]
    assert status == 1
    assert any("large values" in case["case"] and "nan, not" in case["message"] for case in failed)


def test_an_adapter_that_exits_fails():
    link("relu")(lambda out: sys.exit(0))
    assert checked("relu", *SLOT)[0] == 1


def test_a_crash_names_its_case():
    program = """if True:
    import os, resource, infini.cli
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    infini.link("relu", platform="cpu", slot=20)(lambda out: os.abort())
    infini.cli.main(["check", "--slot=20"])"""
    assert " in relu, slot 20, float16, " in run_python(program, status=-signal.SIGABRT)[1]


def test_a_broken_entry_point_fails(monkeypatch, capsys):
    broken = {"acme = acme.providers": "ImportError: no driver"}
    monkeypatch.setattr(providers, "load_modules", lambda: broken)
    assert main(["check", *SLOT]) == 1
    assert "`acme = acme.providers` fails: ImportError: no driver" in capsys.readouterr().out
    assert checked("sin")[1]["broken_entry_points"] == broken


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SLOT, "there is no operator to check in slot 20 on cpu"),
        (("sin", *SLOT), "there is no operator 'sin' to check in slot 20 on cpu"),
        (("sinn",), "there is no operator 'sinn' to check on cpu; did you mean 'sin'?"),
    ],
)
def test_nothing_to_check_is_a_mistake(arguments, message, capsys):
    assert main(["check", *arguments]) == 1
    assert capsys.readouterr().err == f"infini: {message}\n"
