"""Takes crops through a tower's stages, chunk by chunk, so that no piece of the work is long."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from spurdog.core.bundle import EXTRA_WORDS, Bundle, Extra
from spurdog.core.images import Crop, Floats, patch_coordinates
from spurdog.core.parameters import Axis
from spurdog.runtime.devices.base import Device
from spurdog.runtime.row_inputs import RowInputs
from spurdog.runtime.vision.host import HostOps
from spurdog.runtime.vision.stages import MAX_CHUNK_ROWS, Activations, RecordedStages, StepStages

_PIECE_SECONDS = 0.05
_MIN_CHUNK_ROWS = 48
_PER_PAIR = 5  # As in the cost model.
KEPT_PATCHES = 4096
"""The memory for a crop of up to this many is kept for the next."""


def tower_bytes(bundle: Bundle) -> int:
    """Its weights, and its activations for an ordinary image."""
    program = bundle.program.interface
    each = 4 * program.work_words + program.page_bytes[0] // program.page_tokens
    return bundle.weights.stat().st_size + KEPT_PATCHES * each


class VisionTower:
    """A patch's result doesn't depend on the chunks, for the reasons that make a step batch invariant."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        spec, program = bundle.model.spec, bundle.program.interface
        assert spec.projector
        self._spec, self._head, self._host = spec, spec.projector, HostOps(bundle, spec.projector)
        self._stages = (RecordedStages if program.recording else StepStages)(bundle, device)
        self._piece_products = _PIECE_SECONDS * program.products_per_second * device.relative_speed
        self._bundle, self._device = bundle, device
        self._spare: Activations | None = None

    def encode(self, crops: Sequence[Crop]) -> Generator[None, None, Floats]:
        found = []
        for crop in crops:
            count, rows = len(crop.patches), self._chunk_rows(len(crop.patches))
            chunks, (activations, self._spare) = -(-count // rows), (self._spare, None)
            if not activations or activations.chunk_rows != rows or len(activations.work) < chunks:
                activations = self._stages.allocate(chunks, rows)
            found.append((yield from self._encode(crop, activations)))
            self._spare = activations if count <= KEPT_PATCHES else None
        return np.concatenate(found)

    @contextmanager
    def staged_weights(self, archive: NDArray[np.uint8]) -> Iterator[Callable[[], None]]:
        other = VisionTower(replace(self._bundle, updated=archive), self._device)

        def swap() -> None:
            self._stages, other._stages = other._stages, self._stages
            self._host, self._spare = other._host, None

        try:
            yield swap
        finally:
            other.close()

    def close(self) -> None:
        self._stages.close()
        self._spare = None

    def _chunk_rows(self, count: int) -> int:
        """Whole blocks of patches, shared out evenly."""
        spec, block, size = self._spec, self._head.merge**2, self._spec.hidden_size
        own = [each for layer, block in spec.blocks[:2] for each in block.branch.parameters(layer, size)]
        tensors = (tensor for each in own or [self._head.patch_matrix(size)] for tensor in each.tensors)
        products = sum(math.prod(tensor.shape) for tensor in tensors)
        for _, attention in spec.attentions[:1]:
            products += _PER_PAIR * count * attention.num_heads * attention.head_dim
        most = min(max(int(self._piece_products / products), _MIN_CHUNK_ROWS, block), MAX_CHUNK_ROWS)
        blocks = count // block
        return -(-blocks // -(-blocks // (most // block))) * block

    def _encode(self, crop: Crop, activations: Activations) -> Generator[None, None, Floats]:
        spec, head, stages = self._spec, self._head, self._stages
        count, rows, hidden = len(crop.patches), activations.chunk_rows, Axis(spec.hidden_size).padded
        coordinates = patch_coordinates(crop.height, crop.width, head.merge)
        exports = head.export_stages(len(spec.layers))
        merged: list[list[Floats]] = [[] for _ in exports]
        for stage in range(exports[0] + 1):
            for chunk, start in enumerate(range(0, count, rows)):
                own = coordinates[start : start + rows]
                inputs = self._inputs(len(own), count)
                inputs.extras[:, Extra.POSITIONS : Extra.POSITIONS + 2] = own
                if stage == 0:
                    residual, pixels = self._host.embed(crop, crop.patches[start : start + rows], own)
                    given = self._rows(residual)
                    given[:, hidden : hidden + head.patch_values] = pixels
                    inputs = inputs._replace(embeddings=[given])
                stages.run(stage, activations, chunk, inputs)
                for part, exporter in enumerate(exports):
                    if stage == exporter:
                        with np.errstate(all="ignore"):  # The request fails once its logits aren't finite.
                            merged[part].append(
                                self._host.merge(crop, stages.exported(len(own), hidden), own, part)
                            )
                yield

        tokens, width = count // head.merge**2, Axis(head.output_size).padded
        embeddings = np.empty((tokens, len(exports), width), np.float32)
        for part, vectors in enumerate(map(np.concatenate, merged)):
            for start in range(0, tokens, rows):
                given = self._rows(vectors[start : start + rows])
                inputs = self._inputs(len(given), len(given))._replace(embeddings=[given])
                stages.run(exports[0] + 1 + part, activations, 0, inputs)
                embeddings[start : start + rows, part] = stages.exported(len(given), width)
                yield
        return embeddings.reshape(tokens, -1)

    def _inputs(self, rows: int, seen: int) -> RowInputs:
        extras = np.zeros((rows, EXTRA_WORDS), np.int32)
        extras[:, Extra.EMBEDDING] = np.arange(1, rows + 1) * self._spec.embedding_width
        extras[:, Extra.VISIBLE_END] = seen
        return RowInputs(extras)

    def _rows(self, values: Floats) -> Floats:
        return np.pad(values, ((0, 0), (0, self._spec.embedding_width - values.shape[1])))
