"""Fits each layer's weights to the calibration samples as they are rounded."""
