"""Conversion between model formats: torch to ONNX, ONNX to int8, and import."""
