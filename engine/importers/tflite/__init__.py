"""TensorFlow Lite files as standard ONNX models."""

from engine.importers.tflite.converter import convert

__all__ = ["convert"]
