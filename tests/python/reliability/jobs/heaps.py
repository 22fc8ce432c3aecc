"""Measures the C heap, which is where the library's memory is."""

import ctypes


class _Figures(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def heap_bytes():
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _Figures
    figures = read().figures
    return figures[4] + figures[7]  # Mapped on their own, and in use within arenas.
