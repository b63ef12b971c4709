"""Loads a program whose kernels are written in MLIR, and calls its functions."""

from collections.abc import Iterable, Sequence
from typing import Any

import iree.runtime as rt

from spurdog.core.bundle import PARAMETER_SCOPE, Bundle
from spurdog.runtime.bundles import loading_error
from spurdog.runtime.devices.base import Buffer, Device


class StepFunctions:
    """Only a thread that may call the device's driver may construct it or call it."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        try:
            instance, weights = rt.VmInstance(), rt.ParameterIndex()
            if bundle.updated is None:
                weights.load(str(bundle.weights))
            else:
                weights.load_from_file_handle(rt.FileHandle.wrap_memory(bundle.updated), "irpa")
            self._module = rt.VmModule.copy_buffer(instance, bundle.vmfb.read_bytes())
            provider = weights.create_provider(scope=PARAMETER_SCOPE)
            parameters = rt.create_io_parameters_module(instance, provider)
            hal = rt.create_hal_module(instance, device.hal)
            self._context = rt.VmContext(instance, [parameters, hal, self._module])
        except (OSError, RuntimeError, ValueError, IndexError) as error:
            raise loading_error(bundle, device, error) from error
        self._functions: dict[str, Any] = {}

    def call(self, name: str, buffers: Sequence[Buffer], counts: Iterable[int]) -> None:
        if name not in self._functions:
            self._functions[name] = self._module.lookup_function(name)
        arguments = rt.VmVariantList(len(buffers) + 6)
        for each in buffers:
            arguments.push_ref(rt.HalBufferView(each.buffer, [each.size // 4], rt.HalElementType.INT_32))
        for count in counts:
            arguments.push_int(count)
        self._context.invoke(self._functions[name], arguments, rt.VmVariantList(len(buffers)))
