"""Runs the launches that reach the stand-in driver in Triton's interpreter.

Importing it changes Triton for the whole process, and `install` loads the driver for good.
"""

import ctypes
import inspect
import os
import threading
import traceback
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from spurdog.compiler.backends.triton_gpu import recorder
from spurdog.compiler.backends.triton_gpu.binaries import Binary, compile_kernels
from spurdog.compiler.backends.triton_gpu.triton_compiler import UNALIGNED, function_of

BF16, Handle = ml_dtypes.bfloat16, interpreter.TensorHandle
_KEY_BYTES = 64
_launching = threading.Lock()
"""The interpreter's state is global, and each model's device launches from its own thread."""
state = SimpleNamespace(compiles=False, faults=[], binaries={})
"""Unless it `compiles`, a kernel's binary is only a number, which saves a few seconds for each."""


def _wide(value):
    return (
        Handle(value.data.view(BF16).astype(np.float32), tl.float32)
        if value.dtype.scalar == tl.bfloat16
        else value
    )


def _narrow(data):
    return Handle(data.astype(BF16).view(np.uint16), tl.bfloat16)


def _dot(self, a, b, total, *options):
    """Sixteen products at a time, as tensor cores add them, so that no sum depends on a tile's shape."""
    a, b, total = _wide(a).data.astype(np.float64), _wide(b).data.astype(np.float64), total.data
    for part in a.reshape(len(a), -1, 16).swapaxes(0, 1) @ b.reshape(-1, 16, b.shape[1]):
        total = (total + part).astype(np.float32)
    return Handle(total, tl.float32)


def _mend_interpreter():
    """It keeps bf16 as uint16, does integer arithmetic on that, and truncates its casts."""
    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor
    cast, binary, patch_language = builder.cast_impl, builder.binary_op, interpreter._patch_lang

    def binary_op(self, a, b, op):
        is_narrow = a.dtype.scalar == tl.bfloat16
        return _narrow(binary(self, _wide(a), _wide(b), op).data) if is_narrow else binary(self, a, b, op)

    def patch_index(tensor, scope):  # numpy refuses its int() of a loop's bounds.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    builder.cast_impl = lambda self, a, to: (
        _narrow(a.data) if to.scalar == tl.bfloat16 else cast(self, _wide(a), to)
    )
    builder.get_bf16 = lambda self, number: _narrow(np.array([number], np.float32))
    builder.binary_op, builder.create_dot, interpreter._patch_lang_tensor = binary_op, _dot, patch_index
    # It would patch the language again at every call of a helper, which takes most of its time.
    for function in (_mend_interpreter, tl.zeros.fn):
        patch_language(function)
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
    tl.constexpr.__getattr__ = lambda self, name: getattr(self.__dict__.get("value"), name)


def _binaries(kernels, architecture):
    found = compile_kernels(kernels, architecture) if state.compiles else {}
    for kernel in kernels:
        number = Binary(str(len(state.binaries)).encode().ljust(_KEY_BYTES), 32 * kernel.warps, 0)
        binary = found.setdefault(kernel, number)
        state.binaries[binary.image] = kernel, binary
    return found


def _launch(image, grid, threads, shared, arguments):
    """It knows only what the driver was given."""
    try:
        start = ctypes.string_at(image, _KEY_BYTES)
        kernel, binary = state.binaries.get(start) or next(
            found
            for key, found in state.binaries.items()
            if key.startswith(start) and ctypes.string_at(image, len(key)) == key
        )
        assert (threads, shared) == (binary.threads, binary.shared_bytes)
        function, values = function_of(kernel), []
        for number, parameter in enumerate(inspect.signature(function.fn).parameters.values()):
            if (kind := parameter.annotation) is not tl.constexpr:
                word = (ctypes.c_uint64 if kind.is_ptr() else ctypes.c_int32).from_address(arguments[number])
                assert parameter.name in UNALIGNED or word.value % 16 == 0, (kernel.name, parameter.name)
                values.append(tl.tensor(Handle(np.array([word.value], type(word)), kind), kind))
        # It would turn a bare number into a tensor.
        constants = {
            name: tl.constexpr(each) if isinstance(each, int | float) else each
            for name, each in kernel.constants
        }
        with _launching, np.errstate(all="ignore"):
            function[tuple(grid[:3])](*values, **constants)
    except Exception:  # ctypes would only print it.
        state.faults.append(traceback.format_exc())


_words = (
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_uint,
    ctypes.c_uint,
    ctypes.POINTER(ctypes.c_void_p),
)
_handler = ctypes.CFUNCTYPE(None, *_words)(_launch)


def install(folder):
    driver, _ = (ctypes.CDLL(folder / name, ctypes.RTLD_GLOBAL) for name in ("libcuda.so.1", "libcuda.so"))
    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(_handler, ctypes.c_void_p).value
    recorder.compile_kernels = _binaries
    _mend_interpreter()
