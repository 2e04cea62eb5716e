"""Model export: PyTorch checkpoint to ONNX to TensorRT engine, with each step validated."""

from fvedge.export.pipeline import ExportResult, export_model

__all__ = ["ExportResult", "export_model"]
