"""Turns each step into calls of an export's prefill and decode functions."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spurdog.core.config import DEFAULT_MAX_NUM_SEQS, EngineConfig
from spurdog.core.cost import StepCost
from spurdog.core.errors import ConfigError
from spurdog.core.step import (
    Capabilities,
    KvCacheGroup,
    RowRequest,
    SampledToken,
    SamplingSpec,
    Span,
    StepBatch,
    StepResult,
)
from spurdog.runtime.devices.cpu import Cpu
from spurdog.runtime.sampling import answer
from spurdog.runtime.sharktank.module import Cache, Module, Row
from spurdog.runtime.sharktank.traits import Traits

_DECODES_A_STEP = 4
_CHUNK_TOKENS = 256
# For a probability that rounded to zero. JSON has no infinity.
_LEAST_LOGPROB = -9999.0

_Results = list[NDArray[Any]]
"""One token's logits, or its top values and their ids."""


class ExportExecutor:
    def __init__(
        self,
        module: Module,
        traits: Traits,
        chunk_pages: int | None,
        device: Cpu,
        settings: EngineConfig,
        groups: Sequence[KvCacheGroup],
        max_context: int,
    ) -> None:
        config, [(total_pages, _)] = module.export.config, groups
        self._device, self._files = device, module.files
        self._module, self._traits, self._config = module, traits, config
        page_bytes = config.page_elements * traits.cache_type.size
        self._pool = device.allocate(total_pages * page_bytes).array.reshape(total_pages, -1)
        self._cache = Cache(device, 1 + total_pages, config.page_elements, traits.cache_type)
        size = config.page_tokens
        self._chunk = (chunk_pages or -(-_CHUNK_TOKENS // size)) * size if traits.resumes else max_context

        # A step must hold the export's smallest prefill, beside a token for each other sequence.
        least, seqs = size if traits.resumes else max_context, settings.seqs_per_step
        tokens = settings.max_num_batched_tokens or 2 * self._chunk + seqs
        if tokens < (needed := least + (settings.max_num_seqs or 1) - 1):
            raise ConfigError(
                f"This export prefills {least:,} tokens at a time, so max_num_batched_tokens must be "
                f"at least {needed:,}. Raise it, or leave it out."
            )
        seqs = min(seqs, tokens - least + 1)
        # A call takes as long however few of its rows are used, so a step is sized in whole calls.
        span = (1 - 1e-6) / min(_DECODES_A_STEP * config.decode_batch_sizes[-1], seqs)
        row = min(span, 1 / (2 * self._chunk))
        self.cost = StepCost(0, 0) if settings.max_num_batched_tokens else StepCost(row, span - row)
        self.capabilities = Capabilities(
            vocab_size=traits.vocab_size,
            max_context=max_context,
            page_tokens=size,
            true_logits=traits.normalization == "none",
            cache_groups=tuple(groups),
            max_num_batched_tokens=tokens,
            max_num_seqs=seqs,
            max_outputs=max(seqs, DEFAULT_MAX_NUM_SEQS),
            whole_prompts=not traits.resumes,
            span_alignment=size,
            known_logits=traits.top_k,
            true_logprobs=traits.top_k is None or traits.normalization != "none",
            scores_prompts=traits.top_k is None and not traits.final_only,
        )

    def submit(self, batch: StepBatch) -> Future[StepResult]:
        return self._device.submit(lambda: self._run(batch))

    def _run(self, batch: StepBatch) -> StepResult:
        for _, source, target in batch.copies:
            self._pool[target] = self._pool[source]
        answers: list[list[SampledToken]] = [[] for _ in batch.spans]
        # A span's pieces depend on each other, so each round takes the next piece of every span.
        pieces = [list(self._pieces(span)) for span in batch.spans]
        for turn in range(max(map(len, pieces))):
            rows = {n: each[turn] for n, each in enumerate(pieces) if turn < len(each)}
            for group in self._groups(rows):
                with self._files:
                    results = self._call([rows[n] for n in group])
                for at, n in enumerate(group):
                    answers[n] += self._answers(batch.spans[n], rows[n], [result[at] for result in results])
        return answers

    def _pieces(self, span: Span) -> Iterator[Row]:
        size, end = self._config.page_tokens, span.start + len(span.tokens)
        start = span.start
        while start < end:
            # Prefill feeds at least two pages, which from the last page would be past the export's context.
            last_page = start // size == self._module.export.most_pages - 1
            stop = start + 1 if last_page else min(end, start + self._chunk)
            pages = span.page_tables[0][: -(-stop // size)]
            yield Row(span.tokens[start - span.start : stop - span.start], start, pages)
            start = stop

    def _groups(self, rows: dict[int, Row]) -> Iterator[list[int]]:
        """The rows of each call. A call is padded to its longest row, so they are grouped by length."""
        order = sorted(rows, key=lambda n: (len(rows[n].tokens), rows[n].start))
        singles = [n for n in order if len(rows[n].tokens) == 1]
        most = self._config.decode_batch_sizes[-1]
        for first in range(0, len(singles), most):
            yield singles[first : first + most]
        group: list[int] = []
        for n in reversed(order[len(singles) :]):
            _, width = self._module.prefill_pages([rows[other] for other in (*group, n)])
            if len(group) == self._config.prefill_batch_sizes[-1] or width > self._module.export.most_pages:
                yield group
                group = []
            group.append(n)
        if group:
            yield group

    def _call(self, rows: Sequence[Row]) -> _Results:
        """Passes the module only these rows' pages, since it copies its whole cache in every call."""
        size, scratch = self._config.page_tokens, self._cache.pages
        # Attention multiplies unused slots by zero, so a NaN that another sequence left there would spread.
        scratch[0] = 0
        slots: dict[int, int] = {}
        for row in rows:
            for index, page in enumerate(row.pages):
                if page not in slots:
                    slots[page] = len(slots) + 1
                    scratch[slots[page]] = self._pool[page] if index * size < row.start else 0
        function = self._module.prefill if len(rows[0].tokens) > 1 else self._module.decode
        results = function([replace(row, pages=[slots[n] for n in row.pages]) for row in rows], self._cache)
        for row in rows:
            for page in row.pages[row.start // size :]:
                self._pool[page] = scratch[slots[page]]
        return results

    def _answers(self, span: Span, row: Row, results: _Results) -> Iterator[SampledToken]:
        first_requested = span.start + len(span.tokens) - len(span.requests)
        for position in range(max(first_requested, row.start), row.start + len(row.tokens)):
            at = 0 if self._traits.final_only else position - row.start
            yield self._answer(span.requests[position - first_requested], [result[at] for result in results])

    def _answer(self, request: RowRequest, results: _Results) -> SampledToken:
        values = results[0].astype(np.float32)
        normalized = self._traits.normalization != "none"
        if self._traits.normalization == "softmax":
            with np.errstate(divide="ignore"):
                values = np.log(values)
        if normalized:
            values = np.maximum(values, _LEAST_LOGPROB)
        if self._traits.top_k is None:
            return answer(request, values)

        ids = results[1]
        limit = request.vocab_size if isinstance(request, SamplingSpec) else self._traits.vocab_size
        known = (ids >= 0) & (ids < limit)
        if not known.any() or not np.isfinite(values).all():
            return SampledToken(0, math.nan)
        logits = np.full(limit, -np.inf, np.float32)
        logits[ids[known]] = values[known]
        choice = answer(request, logits, logsumexp=0.0 if normalized else None)
        return replace(choice, top=tuple(pair for pair in choice.top if pair[1] > -math.inf))

    def check(self) -> None:
        self._files.check()

    def close(self) -> None:
        """Releases the weights and the cache."""
        self._files.close()
        for name in ("_module", "_cache", "_pool"):
            self.__dict__.pop(name, None)
