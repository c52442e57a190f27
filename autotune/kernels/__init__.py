"""Kernels, their inputs and their references. They import torch, Triton and aiter, never the tuner."""
