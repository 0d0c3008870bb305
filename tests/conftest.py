import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import skips

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the GPU; for tests/engine/gpu only")
    parser.addoption("--forbid-skips", action="store_true", help="fail on a skip that tests/skips.py omits")


def pytest_configure(config):
    if config.getoption("forbid_skips"):
        config.pluginmanager.register(skips)
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Other tests expect the CPU's backends to be the default.


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no core is left with a long one at the end."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(scope="session")
def shared_models():
    """The folder of other people's models, which the repository does not hold."""
    folder = ROOT.parent / "shared" / "models"
    if not folder.is_dir():
        pytest.skip("the folder of public models is absent")
    return folder


@pytest.fixture(autouse=True)
def placement_ignores_the_clock(monkeypatch):
    """On a busy machine, or under the sanitizers, a timing could move the layers that a test is about."""
    monkeypatch.setattr("engine.pipeline.races._LEAST_GAIN_MS", float("inf"))
    monkeypatch.setattr(
        "engine.pipeline.verification.settle_device", lambda graph, policy, *_: (graph, policy)
    )
