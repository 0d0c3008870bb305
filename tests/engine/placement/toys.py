"""Backends that compute as CpuRef does, but refuse what a test tells them to."""

import engine.backends
from engine.backends.cpu_ref import CpuRef


def toy(backend_id, refuses=lambda layer: False, compiles=True):
    class Toy(CpuRef):
        id = backend_id

        def refusal(self, layer, graph):
            return f"no {layer.op} here" if refuses(layer) else None

        def compile(self, partition, graph):
            if not compiles:
                raise RuntimeError("out of registers")
            return super().compile(partition, graph)

    return Toy


def install(monkeypatch, *backends):
    monkeypatch.setattr(engine.backends, "BACKENDS", backends)
