"""Runs plans on WebGPU."""
