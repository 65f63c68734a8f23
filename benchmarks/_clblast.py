"""CLBlast's float32 product, on ckw's own queue."""

import ctypes
import ctypes.util

import ckw

_ROW_MAJOR, _AS_IS = 101, 111


def product(a, b, out):
    """A function that computes `out = a @ b` on device arrays, or None if CLBlast is not installed."""
    library = ctypes.util.find_library("clblast")
    if library is None:
        return None
    sgemm, size = ctypes.CDLL(library).CLBlastSgemm, ctypes.c_size_t
    queue = ctypes.c_void_p(ckw.context().queue.int_ptr)

    def matrix(array):
        return ctypes.c_void_p(array.base_data.int_ptr), size(array.offset // 4), size(array.shape[1])

    def call():
        sizes = map(size, (*out.shape, a.shape[1]))
        one, zero = ctypes.c_float(1), ctypes.c_float(0)
        arguments = (*sizes, one, *matrix(a), *matrix(b), zero, *matrix(out), ctypes.byref(queue), None)
        if status := sgemm(_ROW_MAJOR, _AS_IS, _AS_IS, *arguments):
            raise RuntimeError(f"CLBlast failed with status {status}")

    return call
