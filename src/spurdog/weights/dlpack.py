"""Views another library's tensor as a numpy array, through DLPack."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_CPU = 1
_UINT, _BFLOAT = 1, 4
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}
"""By the capsule's name: where in its struct the code of the elements' type is."""
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _OnHost:
    """numpy refuses bfloat16, so this relabels such a tensor as 16-bit integers."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.is_bfloat16 = tensor, False

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        if self._tensor.__dlpack_device__()[0] != _CPU:
            options |= {"dl_device": (_CPU, 0), "copy": True}
        capsule = self._tensor.__dlpack__(**options)
        name = _name_of(capsule)
        code = ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _TYPE_CODE_AT[name])
        if code.value == _BFLOAT:
            code.value, self.is_bfloat16 = _UINT, True
        return capsule


def to_numpy(tensor: Any) -> NDArray[Any]:
    """One that isn't on the CPU is copied there."""
    if isinstance(tensor, np.ndarray):
        return tensor
    # PyTorch exports no tensor that requires a gradient.
    source = _OnHost(tensor.detach() if hasattr(tensor, "detach") else tensor)
    array: NDArray[Any] = np.from_dlpack(source)
    return array.view(ml_dtypes.bfloat16) if source.is_bfloat16 else array
