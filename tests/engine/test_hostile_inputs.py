"""Every model of ONNX's node suite, on inputs that are empty or extreme, loaded as a server loads it.

A fault in foreign code may cost a worker. One in our own kernels would end this process, and so the test.
"""

import threading
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest

import engine
from tests.engine.test_onnx_node_suite import has_plain_numeric_tensors

LIMIT = 256 << 20
SECONDS = 2


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            case
            for case in collect_testcases()
            if has_plain_numeric_tensors(case) and "_expanded" not in case.name
        ]


def with_open_sizes(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for port in (*model.graph.input, *model.graph.output):
        for size in port.type.tensor_type.shape.dim:
            size.Clear()
    return model


def hostile(feed, random):
    for name, value in feed.items():
        for axis in range(value.ndim):
            yield feed | {name: np.take(value, [], axis).astype(value.dtype)}
    for axis in range(
        max((value.ndim for value in feed.values()), default=0)
    ):  # As a batch of none would come.
        yield {
            name: value[(slice(None),) * axis + (slice(0),)] if value.ndim > axis else value
            for name, value in feed.items()
        }
    integers = {name: np.iinfo(value.dtype) for name, value in feed.items() if value.dtype.kind in "iu"}
    for name, limits in integers.items():
        for extreme in (limits.min, limits.max):
            others = {
                other: np.full_like(feed[other], -1)
                for other in integers
                if integers[other].min and random.random() < 0.7
            }
            yield feed | others | {name: np.full_like(feed[name], extreme)}


def sweep(cases, backend, folder):
    outcomes, random = Counter(), np.random.default_rng(0)
    for case in cases:
        feed = {
            port.name: np.asarray(value)
            for port, value in zip(case.model.graph.input, case.data_sets[0][0], strict=False)
        }
        try:
            engine.optimize(
                with_open_sizes(case), engine.Options(backends=[backend], guard=False), [feed], threads=1
            ).save(folder)
        except engine.EngineError:
            continue
        network = engine.load(folder, threads=1, isolated=True)
        for variant in hostile({info.name: feed[info.name] for info in network.inputs}, random):
            timer = threading.Timer(SECONDS, (control := engine.RunControl(LIMIT)).cancel)
            timer.start()
            try:
                network.execute(variant, control=control)
                outcomes["answered"] += 1
            except engine.EngineError as error:
                outcomes[type(error).__name__] += 1
            timer.cancel()
    print(f"{backend}: {dict(outcomes)}")
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["CpuAcc", "CpuOrt", "CpuRef"])
def test_no_input_ends_the_process_that_serves(cases, backend, tmp_path):
    outcomes = sweep(cases, backend, tmp_path)
    assert outcomes["answered"] > 500 and outcomes["InvalidInput"] > 100
