"""Launches the recurrent mixers."""

from spurdog.compiler.backends.common.plan import CacheLayout
from spurdog.compiler.backends.triton_gpu.launch import Address, ceil_div, launch
from spurdog.compiler.backends.triton_gpu.program import Activations, Floats, Program, lines_per_program
from spurdog.core.parameters import GROUP, Axis
from spurdog.core.spec import GatedDeltaNet, Recurrent, ShortConv

_CHANNELS = 128


def mix(
    program: Program, cache: CacheLayout, y: Floats, mixer: Recurrent, layer: int, target: Activations
) -> None:
    channels, states = mixer.channels.padded, Address("states", 4 * cache.state_starts[layer])
    plan, spans = (program.plan("rows"), program.plan("spans")), program.counts["spans"]
    mixed = target.address if isinstance(mixer, ShortConv) else program.floats("convolved", channels).address
    numbers = y.stride, channels, cache.state_words
    program.run(
        launch(
            "recurrent.convolve",
            (spans, ceil_div(channels, _CHANNELS)),
            (y.address, program.weight("conv", layer), *plan, states, mixed),
            numbers,
            1,
            CONV=mixer.conv,
            IS_SHORT=isinstance(mixer, ShortConv),
            ROTATES=target.rotated,
            ROW_WORDS=program.row_words,
            BLOCK=_CHANNELS,
        )
    )
    if isinstance(mixer, ShortConv):
        return
    size, norms = (
        (mixer.key_dim, mixer.num_value_heads)
        if isinstance(mixer, GatedDeltaNet)
        else (mixer.state_dim, mixer.num_groups)
    )
    first, scanned = mixer.matrices(layer, GROUP)[0], program.floats("scanned", mixer.values.padded).address
    gates, betas, time_steps = (
        y.address.plus(4 * first.start_of(role)) for role in ("mixer_gate", "delta_beta", "time_step")
    )
    weights = (program.weight(role, layer) for role in ("time_step_bias", "decay_rate", "skip_weight"))
    states, lines = (
        states.plus(4 * mixer.conv.state_size(mixer.channels)),
        lines_per_program(mixer.values.padded // norms),
    )
    program.run(
        launch(
            "recurrent.scan",
            (spans, mixer.values.padded // GROUP),
            (mixed, gates, betas, time_steps, *weights, *plan, states, scanned),
            numbers,
            MIXER=mixer,
            SIZE=Axis(size).padded,
            ROW_WORDS=program.row_words,
        ),
        launch(
            "recurrent.gated_norm",
            (ceil_div(program.rows * norms, lines),),
            (scanned, gates, program.weight("gated_norm", layer), target.address),
            (program.rows, y.stride),
            MIXER=mixer,
            COUNT=norms,
            ROTATES=target.rotated,
            LINES=lines,
        ),
    )
