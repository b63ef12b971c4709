"""A decoder's last kernels: from the rows that have outputs to their logits and sampled tokens."""

import math

from spurdog.compiler.backends.common.numerics import LOG2_E, exp2, finish_logits
from spurdog.compiler.backends.common.workspace import Section
from spurdog.compiler.backends.cpu.matmul import Linear, Matmul
from spurdog.compiler.backends.cpu.sampler import Sampler
from spurdog.compiler.backends.cpu.work_stealing import ENOUGH_ITEMS, last_to_finish, work_items
from spurdog.compiler.backends.cpu.workspace import Step, Workspace, mask_padding
from spurdog.compiler.mlir.kernel import Kernel, Pointer, Variable
from spurdog.compiler.mlir.values import Value
from spurdog.core.parameters import GROUP, groups
from spurdog.core.spec import LmHead


class _OutputMatmul(Matmul):
    """Takes only the rows that have outputs."""

    def _record(self, group: Value, row: Value, more: int) -> Pointer:
        return self.step.record(self._input, self.step.output_row(self._first + row + more), group)


def lm_head(workspace: Workspace, linear: Linear, head: LmHead) -> Kernel:
    k = Kernel("head")
    matmul = _OutputMatmul(k, workspace, linear, k.size("outputs"))
    with matmul.strips(1) as group, matmul.rows() as (row, (values,)):
        at = k.view("logits", "f32") + row * workspace.logits_words + group * GROUP
        at.store(mask_padding(k, group, workspace.spec.vocab_size, finish_logits(head, values), -math.inf))
    return k


def sample(workspace: Workspace) -> Kernel:
    """Finds each output's first argmax and its logsumexp, and samples a token if asked to.

    A work item is one segment of a row's logits.
    """
    k, vocab_size = Kernel("sample"), workspace.spec.vocab_size
    count, section = min(groups(vocab_size), ENOUGH_ITEMS), Section("logit segments", 3 * ENOUGH_ITEMS)
    with work_items(k, k.size("outputs") * count) as item:
        output, segment = item // count, item % count
        logits = k.view("logits", "f32") + output * workspace.logits_words
        summary, found = logits + (workspace.logits_words - 3), Step(k, workspace).section(section)
        found += output * section.words
        start, end = ((segment + n) * groups(vocab_size) // count * GROUP for n in (0, 1))
        _summarize(k, logits, start, end, found + segment * 3)
        # The counter is in the row's padding.
        with last_to_finish(k, (summary + -7).view("i32"), count):
            peak, token, total = _combine(k, found, count)
            (summary + 1).view("i32").store(token.value)
            (summary + 2).store(total.math("log") + peak)
            Sampler(k, logits, vocab_size, peak, summary + -6).sample(token)
            summary.view("i32").store(token.value)
    return k


def _summarize(k: Kernel, logits: Pointer, start: Value, end: Value, result: Pointer) -> None:
    """Writes a segment's highest logit, where that first is, and the sum of exp(logit - highest)."""
    peaks = Variable((logits + start).load(GROUP))
    with k.loop(start + GROUP, end, GROUP) as at:
        peaks.value = peaks.value.max((logits + at).load(GROUP))
    peak, nowhere = peaks.value.highest(), end.to("i32")
    totals, best = Variable(k.zeros("f32", 16)), Variable(nowhere.splat(16))
    with k.loop(start, end, 16) as at:
        values = (logits + at).load(16)
        totals.value += exp2((values - peak) * LOG2_E)
        best.value = best.value.min((k.iota(16) + at.to("i32")).where(values.equals(peak), nowhere))
    result.store(peak)
    (result + 1).view("i32").store(best.value.fold(Value.min).lane(0))
    (result + 2).store(totals.value.sum())


def _combine(k: Kernel, segments: Pointer, count: int) -> tuple[Value, Variable, Value]:
    """The same three for the whole row."""
    peak, best = Variable(segments.load()), Variable((segments + 1).view("i32").load())
    with k.loop(3, 3 * count, 3) as at:
        is_higher = (segments + at).load() > peak.value
        best.value = (segments + at + 1).view("i32").load().where(is_higher, best.value)
        peak.value = (segments + at).load().where(is_higher, peak.value)
    total = Variable(k.zeros("f32"))
    with k.loop(0, 3 * count, 3) as at:
        factor = exp2(((segments + at).load() - peak.value).splat(4) * LOG2_E).lane(0)
        total.value += factor * (segments + at + 2).load()
    return peak.value, best, total.value
