"""Holds what the readers of ONNX and TFLite files share."""
