"""The commands of `record_sampling`."""

from spurdog.compiler.backends.triton_gpu.launch import Address, Command, Copy, Symbol, launch
from spurdog.core.parameters import Axis
from spurdog.core.recording import REQUEST, SAMPLING_COUNTS

_CHUNK = 4096
_WIDE = {"warps": 16, "BLOCK": 8192, "FEW": 2048}


def _chunks(vocab: int) -> int:
    return -(-vocab // _CHUNK)


def scratch_bytes(vocab: int) -> int:
    """For each output: its adjusted logits, a list of tokens, and its chunks' totals."""
    return 8 * Axis(vocab).padded + 32 * _chunks(vocab)


def sampling_commands(vocab: int) -> list[Command]:
    outputs, adjustments, truncates, reports, lists, words, result_words = map(Symbol, SAMPLING_COUNTS)
    stride, count = Axis(vocab).padded, _chunks(vocab)
    logits, requests, results = Address("logits"), Address("plan"), Address("results")
    adjusted, tokens, chunks = (Address("scratch", outputs * (4 * stride * n)) for n in range(3))
    sizes, jobs = (vocab, stride), requests.plus(outputs * REQUEST.size)
    return [
        Copy(Address("upload"), requests, words * 4),
        launch("sampling.adjust", (adjustments,), (logits, requests, jobs, adjusted), sizes, 16, BLOCK=8192),
        launch("sampling.scan", (outputs, count), (logits, adjusted, requests, chunks), sizes, BLOCK=_CHUNK),
        launch("sampling.pick", (outputs,), (logits, requests, chunks, results), sizes, 1, CHUNKS=count),
        launch(
            "sampling.truncate",
            (outputs * truncates,),
            (logits, adjusted, requests, chunks, tokens, results),
            (stride,),
            CHUNKS=count,
            **_WIDE,
        ),
        launch(
            "sampling.report",
            (outputs * reports,),
            (logits, adjusted, requests, results),
            (stride,),
            16,
            BLOCK=8192,
        ),
        launch(
            "sampling.list_logits",
            (outputs * lists,),
            (logits, requests, tokens, results),
            (stride,),
            **_WIDE,
        ),
        Copy(results, Address("download"), result_words * 4),
    ]
