"""Post-training quantization of a model's ONNX graph, and measurement of each reduced precision's drift."""

from headcount.export.quantization.quantizer import quantize_model

__all__ = ["quantize_model"]
