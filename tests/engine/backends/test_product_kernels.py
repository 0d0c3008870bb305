"""Which product kernel runs, and what every one of them promises."""

import logging
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import engine
from engine import optimize
from engine.backends.cpu_acc import ISA_VARIABLE, _native, kernels
from tests.engine.models import BF16, Model, distance, literal, normal, only

HYBRID = {"hybrid_int8": True}
INT4 = {"reduce_fp32_to_int4": True}
FLAGS = {
    "amx": "amx_bf16",
    "avx512bf16": "avx512_bf16",
    "avx512vnni": "avx512_vnni",
    "avxvnni": "avx_vnni",
    "avx512": "avx512vl",
    "avx2": "avx2",
    "bfmmla": "bf16",
    "bfdot": "bf16",
    "i8mm": "i8mm",
    "sdot": "asimddp",
    "neon": "asimd",
}


def product(depth, columns):
    model = Model()
    return model.build(model.MatMul(model.input("x", ["rows", depth]), normal(depth, columns)))


def on(backend, proto, precision):
    return optimize(proto, literal(**precision, backends=[backend]), threads=2)


@pytest.fixture
def pretend(monkeypatch):
    """Replaces the CPU by one with a width and an extension, whose kernels take these times."""

    def forget():
        for cached in (
            kernels._choose,
            kernels._choose_for_windows,
            kernels._seconds,
            kernels.self_check_failures,
        ):
            cached.cache_clear()

    def pretend(seconds, fault=""):
        timed = []
        sets = [
            SimpleNamespace(name="dot", base="wide", fault=fault),
            SimpleNamespace(name="wide", base="wide", fault=""),
        ]
        records = [
            SimpleNamespace(
                number=number,
                isa=isa,
                format="bf16",
                rows=_native.DType[rows],
                reads_windows=isa == "wide",
                time=lambda isa=isa: timed.append(isa) or seconds[isa],
            )
            for number, (isa, rows) in enumerate([("dot", "bfloat16"), ("wide", "float32")])
        ]
        monkeypatch.delenv(ISA_VARIABLE, raising=False)
        monkeypatch.setattr(_native, "instruction_sets", lambda: sets)
        monkeypatch.setattr(_native, "product_kernels", lambda: records)
        forget()
        return timed

    yield pretend
    forget()


def test_every_instruction_set_of_this_cpu_passes_the_self_check():
    cpu = Path("/proc/cpuinfo")
    if not cpu.exists():
        pytest.skip("the CPU's features are listed only on Linux")
    expected = [isa for isa, flag in FLAGS.items() if flag in cpu.read_text().split()]
    assert [isa for isa in kernels.usable_sets() if "emulated" not in isa] == [*expected, "portable"]
    assert kernels.self_check_failures() == ()


@pytest.mark.parametrize(("dot", "chosen"), [(0.5, "dot"), (1.05, "dot"), (2, "wide")])
def test_the_clearly_fastest_kernel_is_chosen_and_each_is_timed_once(pretend, dot, chosen):
    timed = pretend({"dot": dot, "wide": 1})
    assert [kernels.choose_kernel("bf16", "bfloat16").isa for _ in range(2)] == [chosen] * 2
    assert sorted(timed) == ["dot", "wide"]


def test_a_faster_kernel_is_passed_over_where_it_would_round_the_data_or_cannot_read_it(pretend):
    pretend({"dot": 0.5, "wide": 1})
    assert kernels.choose_kernel("bf16", "float32").isa == "wide"
    assert kernels.choose_kernel("bf16", "bfloat16", windows=True).isa == "wide"


@pytest.mark.parametrize(
    ("shape", "groups", "chosen"),
    [
        ((64, 64, 1, 1), 1, "dot"),
        ((64, 256, 1, 1), 1, "dot"),
        ((64, 64, 3, 3), 1, "amx"),
        ((64, 96, 3, 3), 1, "dot"),
        ((64, 64, 3, 3), 2, "dot"),
    ],
)
def test_an_int8_conv_goes_to_amx_at_a_depth_where_that_is_faster_and_else_to_the_widest_vectors(
    pretend, monkeypatch, shape, groups, chosen
):
    pretend({})
    times = {
        "amx": lambda depth: 200 + depth / 4,
        "dot": lambda depth: depth,
        "half": lambda depth: 2 * depth,
    }
    records = [
        SimpleNamespace(isa=isa, format="hybrid", reads_windows=True, time_convolution=time)
        for isa, time in times.items()
    ]
    monkeypatch.setattr(_native, "product_kernels", lambda: records)
    monkeypatch.setattr(kernels, "sets_in_use", lambda: ["wide", *times])
    assert kernels.choose_for_int8_filters(np.zeros(shape, np.int8), groups).isa == chosen


def test_a_set_that_fails_its_self_check_is_logged_shown_and_not_used(pretend, caplog):
    pretend({"dot": 0.5, "wide": 1}, fault="its bf16 product gives wrong sums")
    with caplog.at_level(logging.WARNING):
        info = engine.backends.cpu_acc.CpuAcc().info()
    assert (info.available, info.device) == (True, "cpu (wide)")
    assert info.reason == "dot failed its self-check and is not used: its bf16 product gives wrong sums"
    assert info.reason in caplog.text
    assert kernels.choose_kernel("bf16", "bfloat16").isa == "wide"


@pytest.mark.parametrize(("precision", "name"), [(BF16, "bf16"), (HYBRID, "hybrid"), (INT4, "int4_blocks")])
def test_a_row_has_the_same_bits_in_a_tile_of_any_height(product_isa, precision, name):
    proto, x = product(131, 87), normal(67, 131)
    network = on("CpuAcc", proto, precision)
    offered = {(kernel.isa, kernel.format) for kernel in _native.product_kernels()}
    isa = product_isa if (product_isa, name) in offered else kernels.usable_sets()[product_isa]
    assert network.layers[-1].kernel == f"fully_connected_{name}_{isa}"
    whole = network.run({"x": x})
    assert distance(whole, on("CpuRef", proto, precision).run({"x": x})) < 1e-6
    for rows in (*range(1, 18), 31, 33, 49):
        np.testing.assert_array_equal(only(network.run({"x": x[-rows:]})), only(whole)[-rows:])


@pytest.mark.parametrize("precision", [BF16, HYBRID, INT4])
def test_a_row_that_is_not_finite_spoils_no_other(product_isa, precision):
    network, x = on("CpuAcc", product(33, 20), precision), normal(9, 33)
    expected = only(network.run({"x": x}))
    x[1::2, 0], x[1::2, -1] = np.nan, np.inf
    actual = only(network.run({"x": x}))
    np.testing.assert_array_equal(actual[::2], expected[::2])
    assert np.isnan(actual[1::2]).all()


def test_weights_packed_for_other_kernels_are_not_loaded(tmp_path, monkeypatch):
    if len(kernels.usable_sets()) == 1:
        pytest.skip("this CPU has one instruction set")
    monkeypatch.delenv(ISA_VARIABLE, raising=False)
    on("CpuAcc", product(8, 8), BF16).save(tmp_path)
    monkeypatch.setenv(ISA_VARIABLE, "portable")
    with pytest.raises(engine.DamagedNetwork, match="another kind of CPU"):
        engine.load(tmp_path)
