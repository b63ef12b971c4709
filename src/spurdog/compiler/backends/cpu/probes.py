"""A kernel that does nothing but measure memory bandwidth and the rate of dot products."""

from spurdog.compiler.backends.common.plan import LINE
from spurdog.compiler.backends.cpu.kernel_sets import KernelSet
from spurdog.compiler.mlir.kernel import Kernel, Variable
from spurdog.compiler.mlir.module import Module
from spurdog.compiler.source import ModuleSource

_STREAMS = 4
CHAINS = 12
"""Independent dot products in a round, which is enough to hide their latency."""


def probe_module(ops: KernelSet) -> ModuleSource:
    """In `probe(memory, words, rounds, workers)`, each worker reads its own `words`, and does `rounds`."""
    k, lanes = Kernel("probe_limits"), ops.tuning.lanes
    start = k.view("memory", "i32") + k.x * k.size("words")
    total = Variable(k.zeros("i32", LINE))
    with k.loop(0, each := k.size("words") // (_STREAMS * LINE) * LINE, LINE) as at:
        for stream in range(_STREAMS):
            total.value += (start + each * stream + at).load(LINE)
    start.store(total.value)
    weights, chains = start.load(lanes), [Variable((start + n * lanes).load(lanes)) for n in range(CHAINS)]
    with k.loop(0, k.size("rounds")):
        for chain in chains:
            chain.value = ops.byte_dot(chain.value, weights, chain.value)
    start.store_all([chain.value for chain in chains])
    module = Module("probe", ["memory"], ["words", "rounds", "workers"])
    module.dispatch(k, (module.sizes["workers"], 1))
    return module.source()
