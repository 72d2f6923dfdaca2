"""Kernels that opspec builds itself, from references and from other kernels."""
