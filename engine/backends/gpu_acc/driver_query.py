"""A program that prints, as JSON, what the NVIDIA driver says of the first device that it may use."""

import ctypes
import json

_COMPUTE_CAPABILITY_MAJOR = 75
_NO_DEVICE = 100


def query() -> dict[str, str | int]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"fault": "there is no NVIDIA driver"}
    version, device, generation = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(generation), _COMPUTE_CAPABILITY_MAJOR, device)
    )
    if status == _NO_DEVICE:
        return {"fault": "the NVIDIA driver shows no device"}
    if status:
        return {"fault": f"the NVIDIA driver failed with CUDA error {status}"}
    return {"name": name.value.decode(), "generation": generation.value, "cuda": version.value // 1000}


if __name__ == "__main__":
    print(json.dumps(query()))
