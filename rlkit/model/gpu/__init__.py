"""Kernels, compiled functions and CUDA graphs."""
