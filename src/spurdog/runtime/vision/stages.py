"""Runs one stage of a tower's program for one chunk of patches, on either kind of program."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from spurdog.core.bundle import Bundle, stage_name
from spurdog.core.images import Floats
from spurdog.core.recording import buffer_names, weight_offsets
from spurdog.core.step import Capabilities, Span, StepBatch
from spurdog.runtime.bundles import loading_error, mapped_files_of
from spurdog.runtime.devices.base import Buffer, Device
from spurdog.runtime.plan import max_plan_words, write_plan
from spurdog.runtime.recorded.plan import Planner, padded
from spurdog.runtime.recorded.queue import CommandQueue, HostBuffer
from spurdog.runtime.recorded.weights import upload_weights
from spurdog.runtime.row_inputs import RowInputs, embeddings_bytes
from spurdog.runtime.step_functions import StepFunctions

MAX_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Activations:
    """What a crop keeps on the device from one stage to the next."""

    chunk_rows: int
    work: list[Buffer]
    """For each chunk."""
    pool: Buffer


class Stages(ABC):
    def __init__(self, bundle: Bundle, device: Device, plan_words: int) -> None:
        spec = self._spec = bundle.model.spec
        self._program, self._device = bundle.program.interface, device
        assert spec.projector
        widest = max(spec.embedding_width, spec.projector.matrices(0, spec.hidden_size)[-1].output_size)
        self._buffers = {
            "plan": device.allocate(4 * plan_words),
            "embeddings": device.allocate(embeddings_bytes(spec, MAX_CHUNK_ROWS)),
            "logits": device.allocate(4 * MAX_CHUNK_ROWS * widest),
        }

    def allocate(self, chunks: int, chunk_rows: int) -> Activations:
        program, allocate = self._program, self._device.allocate
        work = [allocate(4 * program.work_size(padded(chunk_rows))) for _ in range(chunks)]
        pages = -(-chunks * chunk_rows // program.page_tokens)
        return Activations(chunk_rows, work, allocate(max(4, pages * program.page_bytes[0])))

    def run(self, stage: int, activations: Activations, chunk: int, inputs: RowInputs) -> None:
        rows, start = len(inputs.extras), chunk * activations.chunk_rows
        pages = list(range(-(-inputs.visible_end(-1) // self._program.page_tokens)))
        inputs.write_embeddings(self._buffers["embeddings"])
        span = Span([0] * rows, start, [pages])
        self._device.submit(partial(self._run, stage, activations, chunk, span, inputs)).result()

    def exported(self, rows: int, width: int) -> Floats:
        """It is valid until the next stage runs."""
        return self._buffers["logits"].read(0, 4 * rows * width).view(np.float32).reshape(rows, width)

    def close(self) -> None:
        self._device.release([self.__dict__.pop(name, None) for name in ("_buffers", "_runner", "_upload")])

    @abstractmethod
    def _run(self, stage: int, activations: Activations, chunk: int, span: Span, inputs: RowInputs) -> None:
        """On a thread that may call the device's driver."""


class StepStages(Stages):
    def __init__(self, bundle: Bundle, device: Device) -> None:
        words = max_plan_words(bundle.program.interface, MAX_CHUNK_ROWS, 0, 1, bundle.model.spec.max_context)
        super().__init__(bundle, device, words)
        self._files = mapped_files_of(bundle, device)
        self._runner = device.submit(partial(StepFunctions, bundle, device)).result()

    def close(self) -> None:
        self._files.close()
        super().close()

    def _run(self, stage: int, activations: Activations, chunk: int, span: Span, inputs: RowInputs) -> None:
        (plan, counts), own = write_plan(StepBatch([span]), self._program, inputs), self._buffers
        own["plan"].write(0, np.frombuffer(plan, np.uint8))
        buffers = own["plan"], activations.work[chunk], activations.pool, own["embeddings"], own["logits"]
        with self._files:
            self._runner.call(
                stage_name(stage), buffers, (*counts, self._device.threads, self._spec.max_context)
            )


class RecordedStages(Stages):
    def __init__(self, bundle: Bundle, device: Device) -> None:
        program, context = bundle.program.interface, bundle.model.spec.max_context
        limits = Capabilities(1, context, program.page_tokens, (), MAX_CHUNK_ROWS, 1, 1)
        self._planner = Planner(program, limits, [None])
        self._planner.max_segments = 0  # They are for rows that see no later keys.
        super().__init__(bundle, device, self._planner.max_words)
        self._buffers["weights"] = device.allocate(weight_offsets(bundle.model)["end"])
        self._recorded_for: Activations | None = None

        def load() -> None:
            self._upload = HostBuffer(device.hal, self._planner.max_words)
            self._runner = CommandQueue(device.hal, bundle.vmfb.read_bytes())

        try:
            upload_weights(bundle, context, self._buffers["weights"])
            device.submit(load).result()
        except (OSError, RuntimeError, ValueError, IndexError) as error:
            self.close()
            raise loading_error(bundle, device, error) from error

    def close(self) -> None:
        super().close()
        self._recorded_for = None

    def _run(self, stage: int, activations: Activations, chunk: int, span: Span, inputs: RowInputs) -> None:
        if activations is not self._recorded_for:
            self._runner.forget()
            self._recorded_for = activations
        counts = self._planner.write([span], self._upload.words, inputs)
        own = {**self._buffers, "work": activations.work[chunk], "pool0": activations.pool}
        known = {name: each.buffer for name, each in own.items()} | {"upload": self._upload.buffer}
        buffers = [known.get(name, known["plan"]) for name in buffer_names(1)]
        self._runner.wait(self._runner.run(stage_name(stage), buffers, chunk, list(counts.values())))
