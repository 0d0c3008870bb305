"""The benchmark needs a GPU and so is seldom run. This keeps it working."""

import pytest


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("resnet50", {"depths": (1, 2), "width": 8, "side": 16}),
        ("distilbert", {"depth": 1, "width": 16, "heads": 2, "words": 1000, "tokens": 4}),
    ],
)
def test_the_benchmark_compares_rivals_that_give_the_same_answers(device, name, sizes, capsys):
    from benchmarks import gpu

    gpu.print_ratios(
        gpu.compare(gpu.SUBJECTS[name](**sizes), device, [1, 32], compiles=False, rounds=1, count=1)
    )
    rows = [
        line.strip("|").split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")
    ]
    errors = [float(row[4]) for row in rows if row[0].strip().isdigit()]
    assert [0 < error < 0.05 for error in errors] == [False, True, True, True] * 2
    assert [row[-1].split(",")[0] for row in rows[-3:]] == [" 3", " 4", " 1.2"]


def test_its_models_are_of_the_real_sizes(simulated):
    import torch

    from benchmarks import gpu

    with torch.device("meta"):
        counts = [sum(each.numel() for each in make().model.parameters()) for make in gpu.SUBJECTS.values()]
    assert counts == [25_557_032, 66_362_880]
