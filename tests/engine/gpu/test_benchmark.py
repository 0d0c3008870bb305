"""The benchmarks need a GPU and so are seldom run. This keeps them working."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.engine.gpu.conftest import server_environment
from tests.engine.text.folders import MEAN_NORMALIZED, bert, tokenizer, write_folder


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("resnet50", {"depths": (1, 2), "width": 8, "side": 16}),
        ("distilbert", {"depth": 1, "width": 16, "heads": 2, "words": 1000, "tokens": 4}),
    ],
)
def test_the_benchmark_compares_rivals_that_give_the_same_answers(device, name, sizes, capsys, monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr("torch.compile", lambda model, **how: model)  # It would take minutes.
    gpu.print_ratios(
        gpu.compare(gpu.SUBJECTS[name](**sizes), device, [1, 32], compiles=True, rounds=1, count=1)
    )
    rows = [
        line.strip("|").split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")
    ]
    errors = [float(row[4]) for row in rows if row[0].strip().isdigit()]
    assert [0 < error < 0.05 for error in errors] == [False, *[True] * 5] * 2
    assert [row[-1].split(",")[0] for row in rows[-6:]] == [" 3", " 4", " 1.2", "  ", "  ", " 1"]


@pytest.mark.slow
def test_the_benchmark_of_texts_reaches_the_gpu_from_its_server(device, tmp_path):
    by_words = tokenizer() | {"pre_tokenizer": {"type": "BertPreTokenizer"}}
    write_folder(folder := tmp_path / "model", bert(), MEAN_NORMALIZED | {"tokenizer.json": by_words})
    command = [sys.executable, "benchmarks/gpu_texts.py", folder, "--texts=40", "--rounds=1"]
    environment = os.environ | server_environment(device, tmp_path)
    report = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "products are on GpuAcc in float16: 32 texts took" in report
    assert "texts run packed on the GPU" in report
    cosines = [float(line.split("|")[-2]) for line in report.splitlines() if line.startswith("| Narrowcast")]
    assert len(cosines) == 8 and min(cosines) > 0.999


def test_its_models_are_of_the_real_sizes(simulated):
    import torch

    from benchmarks import gpu

    with torch.device("meta"):
        counts = [sum(each.numel() for each in make().model.parameters()) for make in gpu.SUBJECTS.values()]
    assert counts == [25_557_032, 66_362_880]
