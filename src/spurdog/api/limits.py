"""A bundle's roofline on this machine, and a profile of its kernels."""

from contextlib import closing
from dataclasses import dataclass

from spurdog.compiler.backends.cpu.probes import CHAINS, probe_module
from spurdog.compiler.build import compile_source
from spurdog.compiler.targets import target_named
from spurdog.core.bundle import Bundle
from spurdog.core.parameters import GROUP
from spurdog.core.step import ScoringSpec, Span, StepBatch
from spurdog.runtime.devices.cpu import Cpu
from spurdog.runtime.plan import write_plan
from spurdog.runtime.probes import kernel_seconds, probe_seconds
from spurdog.runtime.row_inputs import row_inputs

_READ_WORDS = 135_000_000  # Far more than any cache. With a power of two, the streams would share cache sets.
_ROUNDS = 1 << 22


@dataclass(frozen=True)
class Limits:
    """The rates count the matmuls, and leave out the arithmetic of attention."""

    bytes_per_s: float
    products_per_s: float
    """int8 multiplications, with the instructions of the bundle's kernel set."""
    weight_bytes: int
    kv_bytes_per_token: float
    layer_products: int
    head_products: int

    @property
    def prompt_rate(self) -> float:
        return self.products_per_s / self.layer_products

    def decode_rate(self, streams: int, depth: float) -> float:
        reading = (self.weight_bytes + streams * depth * self.kv_bytes_per_token) / self.bytes_per_s
        return streams / max(
            reading, streams * (self.layer_products + self.head_products) / self.products_per_s
        )


def measure_limits(bundle: Bundle, threads: int) -> Limits:
    model, interface = bundle.model, bundle.program.interface
    target = target_named(bundle.program.target, to_run=True)
    assert target.kernel_set
    program, head = (
        compile_source(probe_module(target.kernel_set), target),
        model.packed(model.spec.head_matrix),
    )
    shares = model.spec.active_shares
    layers = [(model.packed(matrix), share * matrix.count) for matrix, share in shares.items()]
    with closing(Cpu(threads=threads)) as device:
        words = _READ_WORDS // threads // 16 * 16
        reading, multiplying = (
            probe_seconds(program, device, words, 0),
            probe_seconds(program, device, 0, _ROUNDS),
        )
    return Limits(
        bytes_per_s=4 * words * threads / reading,
        products_per_s=threads * _ROUNDS * CHAINS * 4 * target.kernel_set.tuning.lanes / multiplying,
        weight_bytes=round(4 * sum(matrix.words * count for matrix, count in (*layers, (head, 1)))),
        kv_bytes_per_token=sum(interface.page_bytes) / interface.page_tokens,
        layer_products=round(sum(matrix.panels * matrix.depth * count for matrix, count in layers))
        * GROUP**2,
        head_products=head.panels * head.depth * GROUP**2,
    )


def profile(bundle: Bundle, threads: int, streams: int, start: int, count: int) -> dict[str, float]:
    """Each kernel's seconds in a step that feeds `count` tokens from `start` for each of `streams`."""
    interface = bundle.program.interface
    each, groups = -(-(start + count) // interface.page_tokens), len(interface.page_bytes)
    spans = [
        Span(
            # Varied, so that they choose different experts.
            [(n * count + row) * 97 % bundle.model.spec.vocab_size for row in range(count)],
            start,
            [range(n * each, (n + 1) * each)] * groups,
            [ScoringSpec(0)],
            [n] * (count + 1) if interface.state_bytes else (),
        )
        for n in range(streams)
    ]
    plan, counts = write_plan(StepBatch(spans), interface, row_inputs(spans, bundle.model.spec))
    return kernel_seconds(bundle, plan, counts, streams * each, threads)
