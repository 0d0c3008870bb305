"""What a fresh process says of GpuAcc, given made-up installations of PyTorch and of the driver."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from engine.backends.gpu_acc.discovery import _runs_on
from tests.engine.gpu.conftest import python_path

DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = 7; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strncpy(name, NAME, size); return device != 7; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? MAJOR : MINOR;
  return attribute != 75 && attribute != 76;
}
"""
ASK = """
import json, sys
{before}
import engine
info = engine.list_backends()[0].model_dump()
driver_is_loaded = "libcuda" in open("/proc/self/maps").read()
print(json.dumps(info | {{"fingerprint": engine.fingerprint()}}))
assert not (driver_is_loaded or sys.modules.get("torch"))
"""


@pytest.fixture
def ask(tmp_path):
    def in_a_new_process(torch="2.13.0", cuda="13.0", targets="sm_75 sm_86 sm_90", memory="", **driver):
        if not shutil.which("cc"):
            pytest.skip("the made-up driver needs a C compiler")
        (tmp_path / "torch").mkdir(exist_ok=True)
        (tmp_path / "torch/__init__.py").write_text(f"class cuda: get_arch_list = {targets!r}.split")
        (tmp_path / "torch/version.py").write_text(f"__version__, cuda = {torch!r}, {cuda!r}")
        macros = {"STATUS": 0, "VERSION": 13000, "NAME": '"Model 9"', "MAJOR": 9, "MINOR": 0} | driver
        flags = [f"-D{name}={value}" for name, value in macros.items()]
        compile_ = ["cc", "-shared", "-fPIC", *flags, "-o", tmp_path / "libcuda.so.1", "-x", "c", "-"]
        subprocess.run(compile_, input=DRIVER, text=True, check=True)
        script = ASK.format(before="" if torch else "sys.modules['torch'] = None")
        env = os.environ | {"PYTHONPATH": python_path(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
        env["NARROWCAST_GPU_MEMORY_BYTES"] = memory
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))

    return in_a_new_process


@pytest.mark.parametrize(
    ("installed", "reason"),
    [
        ({"torch": None}, 'PyTorch is not installed; install the "gpu" extra'),
        ({"torch": "2.9.1"}, "it needs PyTorch 2.11 or later, and this is 2.9.1"),
        ({"torch": "2.13.0+cpu", "cuda": None}, "PyTorch 2.13.0+cpu was built without CUDA"),
        ({"STATUS": 100}, "the NVIDIA driver shows no device"),
        ({"STATUS": 803}, "the NVIDIA driver failed with CUDA error 803"),
        ({"STATUS": "*(volatile int*)0"}, "the NVIDIA driver did not answer (CalledProcessError)"),
        ({"VERSION": 12080}, "PyTorch 2.13.0 needs a driver for CUDA 13.0, and this one is for 12"),
        (
            {"NAME": '"V100"', "MAJOR": 7},
            "PyTorch 2.13.0 has no kernels for the V100, which is sm_70; it was built for sm_75, sm_86, sm_90",
        ),
        ({"targets": None}, "PyTorch 2.13.0 could not be imported (CalledProcessError)"),
        ({"memory": "half"}, 'NARROWCAST_GPU_MEMORY_BYTES is "half", and not a size such as 16GiB'),
    ],
)
def test_an_unavailable_gpu_says_why(ask, installed, reason):
    info = ask(**installed)
    assert (info["id"], info["available"], info["reason"]) == ("GpuAcc", False, reason)


@pytest.mark.parametrize(
    ("target", "suited"),
    [
        ("sm_86", [86, 89]),
        ("sm_87", [87]),
        ("compute_90", [90, 100, 103, 120]),
        ("sm_100a", [100]),
        ("compute_100f", [100, 103]),
    ],
)
def test_kernels_run_on_the_gpus_that_nvidia_says(target, suited):
    assert [gpu for gpu in (60, 70, 80, 86, 87, 89, 90, 100, 103, 120) if _runs_on(target, gpu)] == suited


def test_a_gpu_is_found_without_loading_pytorch_or_the_driver_and_is_part_of_the_fingerprint(ask):
    found = [ask(), ask(torch="2.11.0+cu130"), ask(NAME='"Model 7"', MAJOR=7, MINOR=5)]
    assert [(info["available"], info["device"], info["dtypes"][-1]) for info in found] == [
        (True, "cuda (Model 9, PyTorch 2.13.0)", "bfloat16"),
        (True, "cuda (Model 9, PyTorch 2.11.0+cu130)", "bfloat16"),
        (True, "cuda (Model 7, PyTorch 2.13.0)", "float16"),
    ]
    assert len({info["fingerprint"] for info in found}) == 3
