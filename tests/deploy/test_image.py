import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.deploy import replay
from tests.deploy.tools import ROOT, require, run
from tests.service.harness import wait_for

KEY = "a-key-for-this-test"


def test_hadolint_finds_nothing():
    assert run("hadolint", "Dockerfile") == ""


def test_the_context_leaves_out_what_this_machine_built_or_stored():
    paths = ["engine/network.py", "engine/backends/cpu_acc/_native.so", "narrowcast-data/store/x", ".env"]
    assert [path for path in paths if replay.in_context(Path(path))] == ["engine/network.py"]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    require("bwrap", "setpriv", "nsenter", "curl")
    probe = ["bwrap", "--ro-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "true"]
    if os.getuid() != 0 or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("the replay needs root and namespaces, to become the image's user in a root of its own")
    return replay.build(tmp_path_factory.mktemp("image"))


class Container:
    def __init__(self, image, process):
        self._image = image
        assert "serving" in process.stdout.readline()
        self.server = psutil.Process(process.pid).children(recursive=True)[-1]
        self._enter = ["nsenter", f"--target={self.server.pid}", "--net"]

    def is_healthy(self):
        check = self._image.as_user(*self._image.settings["HEALTHCHECK"].command())
        inside = [*self._enter, "--mount", "--root", "--wd", *check]
        return subprocess.run(inside, capture_output=True).returncode == 0

    def curl(self, path, *arguments):
        url = f"http://127.0.0.1:{self._image.settings['EXPOSE'].text}{path}"
        key = f"Authorization: Bearer {KEY}"
        return run(
            *self._enter, "curl", "-sS", "--fail-with-body", "--noproxy", "*", "-H", key, url, *arguments
        )


def command_of(image, volume, **env):
    command = [*image.settings["ENTRYPOINT"].command(), *image.settings["CMD"].command()]
    return image.container(volume, image.as_user(*command, env=env))


@contextmanager
def running(image, volume, **env):
    command = command_of(image, volume, NARROWCAST_API_KEYS=KEY, **env)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield (container := Container(image, process))
            container.server.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_the_image_serves_on_its_kernels_as_a_plain_user_and_keeps_its_volume(image, tmp_path):
    request = json.dumps({"network": "iris", "inputs": {"measurements": [[5.1, 3.5, 1.4, 0.2]]}})
    with running(
        image, tmp_path / "volume", NARROWCAST_PRELOAD="iris", NARROWCAST_STORE_POLL_SECONDS=0.1
    ) as first:
        assert first.server.uids().effective == 10001
        assert not first.is_healthy()
        options = 'options={"reduce_fp32_to_bf16": true}'
        first.curl("/optimize", "-F", f"model=@{ROOT}/examples/iris.onnx", "-F", "name=iris", "-F", options)
        wait_for(first.is_healthy)
        first.curl(
            "/optimize", "-F", "source=iris", "-F", "name=ort", "-F", 'options={"backends": ["CpuOrt"]}'
        )
    with running(image, tmp_path / "volume") as second:
        assert second.is_healthy()
        for name, backend in (("iris", "CpuAcc"), ("ort", "CpuOrt")):
            reply = json.loads(second.curl("/infer", "-d", request.replace("iris", name)))
            assert reply["outputs"]["probabilities"]["data"][0] > 0.9
            assert {layer["backend"] for layer in reply["layers"]} == {backend}
        assert all("<html" in second.curl(page) for page in ("/", "/docs"))


@pytest.mark.slow
def test_the_image_refuses_to_start_open_to_all(image, tmp_path):
    refused = subprocess.run(
        command_of(image, tmp_path / "volume"), capture_output=True, text=True, timeout=60
    )
    assert (refused.returncode, "NARROWCAST_API_KEYS" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_the_image_holds_pinned_packages_and_no_build_tools(image):
    def spelt(pin):
        return pin.lower().replace("_", "-")

    pins = set(map(spelt, (ROOT / "requirements.txt").read_text().splitlines()))
    folders = image.root.glob("opt/*/lib/*/site-packages/*.dist-info")
    installed = {spelt(folder.stem.replace("-", "==")) for folder in folders}
    assert [pin.partition("==")[0] for pin in installed - pins] == ["narrowcast"]
    assert not [pin for pin in installed if pin.startswith(("cmake=", "ninja=", "nanobind=", "scikit-build"))]
