"""Turns the arguments of `embed` and `rerank` into requests, and their outputs into results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from reprlib import repr as brief

import numpy as np
from numpy.typing import NDArray

from spurdog.api.prompts import checked_ids, is_list
from spurdog.api.requests import Request
from spurdog.core.errors import RequestError
from spurdog.core.options import SamplingParams, flag
from spurdog.core.outputs import GenerationOutput, RankedDocument
from spurdog.core.pooling import PoolingConfig
from spurdog.core.spec import ModelSpec, Pooler
from spurdog.core.step import PoolerOutput
from spurdog.core.text import OutputFormat
from spurdog.text.chat.pairs import PairTemplate
from spurdog.text.processor import TextProcessor

_NO_REPLY = SamplingParams(max_tokens=0, temperature=0.0)


@dataclass(frozen=True, slots=True)
class PoolingRequests:
    """Makes an embedder's or a reranker's requests, in the caller's thread."""

    processor: TextProcessor
    spec: ModelSpec
    pooling: PoolingConfig
    context: int
    pair_template: PairTemplate | None

    def embed_request(
        self, texts: object, prompt_name: object, dimensions: object, truncate: object
    ) -> Request:
        if type(truncate) is int:
            return self._within(truncate).embed_request(texts, prompt_name, dimensions, True)
        cut, prompt = flag({"truncate": truncate}, "truncate", False), self._prompt(prompt_name)
        assert isinstance(self.spec.head, Pooler)
        most = self.spec.head.output_size(self.spec.hidden_size)
        size = checked_count("dimensions", dimensions, most) or self.pooling.dimensions
        if isinstance(texts, np.ndarray):
            texts = texts.tolist()
        items = _items(texts, "texts") if is_list(texts) else [texts]
        many = is_list(texts) and not isinstance(items[0], Integral)
        prompts = []
        for number, text in enumerate(items if many else [texts]):
            if isinstance(text, str):
                ids = self._ids(prompt + text, self.context, cut, "texts")
                prompts.append(self._with_special_tokens([ids], cut, f"Text {number}", "texts"))
            elif not is_list(text):
                message = f"texts must be text, token ids or a list of either, not {brief(text)}."
                raise RequestError(message, param="texts")
            elif prompt_name is not None:
                message = "prompt_name can't be used with token ids, which are taken as they are. Send text."
                raise RequestError(message, param="prompt_name")
            else:
                ids = checked_ids(text, min(self.processor.vocab_size, self.spec.vocab_size), "texts")
                self._check_length(len(ids), cut, f"Text {number}", "texts")
                prompts.append(self._cut(ids, self.context))
        output_format = OutputFormat(embed=partial(_embedding, self.pooling, size))
        return Request(prompts, _NO_REPLY, output_format, "texts", None, many)

    def rerank_request(self, query: object, documents: object, truncate: object) -> Request:
        if type(truncate) is int:
            return self._within(truncate).rerank_request(query, documents, True)
        cut = flag({"truncate": truncate}, "truncate", False)
        if not isinstance(query, str):
            raise RequestError(f"query must be a string, not {brief(query)}.", param="query")
        prefix = "" if self.pair_template else self._prompt(None)
        asked, prompts = self._ids(prefix + query, self.context, cut, "query"), []
        for number, document in enumerate(_items(documents, "documents")):
            if not isinstance(document, str):
                raise RequestError(f"Document {number} is {brief(document)}. Send text.", param="documents")
            what = f"With the query, document {number}"
            # Which of the two is longer decides how they are cut, so a longer document stays longer.
            ids = self._ids(document, max(self.context, len(asked)), cut, "documents")
            if self.pair_template:
                pair = self._templated(self.pair_template, [query, document], [asked, ids], cut, what)
            else:
                pair = self._with_special_tokens([asked, ids], cut, what, "documents")
            prompts.append(self._without_padding(pair))
        score = partial(_score, self.pooling)
        output_format = OutputFormat(score=score, scored_tokens=self.pooling.scored_tokens)
        return Request(prompts, _NO_REPLY, output_format, "documents", None, True)

    def _within(self, tokens: int) -> "PoolingRequests":
        least = len(self.processor.special_token_template(1))
        if tokens < least:
            message = f"truncate must be at least {least}, to leave room for text, and not {tokens}."
            raise RequestError(message, param="truncate")
        return replace(self, context=min(tokens, self.context))

    def _prompt(self, name: object) -> str:
        pooling = self.pooling
        name = pooling.default_prompt if name is None else name
        if name is None:
            return ""
        if not isinstance(name, str) or name not in pooling.prompts:
            way_out = f"Use one of: {', '.join(pooling.prompts)}." if pooling.prompts else "Leave it out."
            raise RequestError(f"This model has no prompt {brief(name)}. {way_out}", param="prompt_name")
        if pooling.prompts[name] and not pooling.pools_prompt:
            raise RequestError(
                f"This model leaves its prompt {name!r} out of its pooling, which is not supported. "
                "Use no prompt, or another model.",
                param="prompt_name",
            )
        return pooling.prompts[name]

    def _ids(self, text: str, needed: int, cut: bool, param: str) -> list[int]:
        if cut:
            text = self.processor.shortened(text, needed, keep_end=self.pooling.truncates_start)
        else:
            self.processor.check_length(text, param)
        text = text.lower() if self.pooling.lower_case else text
        # A control token could end a decoder's turn and answer for it. BERT's mean what they do elsewhere.
        is_plain = param != "texts" and self.pooling.pooling == "lasttoken"
        return self.processor.encode_plain(text) if is_plain else self.processor.encode(text, False)

    def _templated(
        self, template: PairTemplate, texts: list[str], parts: list[list[int]], cut: bool, what: str
    ) -> list[int]:
        """Only the query and the document are cut, since the score is read at the end of the template."""
        instruction, lengths = self._prompt(None), [len(part) for part in parts]
        room = min(sum(lengths), self.context) if cut else sum(lengths)
        while True:
            kept = _kept_lengths(lengths, room)
            query, document = (
                # A cut may fall within a character.
                text
                if len(part) <= most
                else self.processor.decode(self._cut(part, most), False).strip("\ufffd")
                for text, part, most in zip(texts, parts, kept, strict=True)
            )
            ids = self.processor.encode_pair(template, instruction, query, document)
            room -= len(ids) - self.context
            self._check_length(len(ids), cut and room >= len(parts), what, "documents")
            if len(ids) <= self.context:
                return ids

    def _without_padding(self, ids: list[int]) -> list[int]:
        while len(ids) > 1 and ids[-1] == self.pooling.padding and self.spec.is_causal:
            ids.pop()
        return ids

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(0, len(ids) - length) :] if self.pooling.truncates_start else ids[:length]

    def _with_special_tokens(self, parts: list[list[int]], cut: bool, what: str, param: str) -> list[int]:
        """Adds the special tokens around one text or a pair, and folds each token's type into its id."""
        template, vocab_size = self.processor.special_token_template(len(parts)), self.spec.vocab_size
        specials, lengths = len(template) - len(parts), [len(part) for part in parts]
        room = self.context - specials
        self._check_length(specials + sum(lengths), cut and room >= len(parts), what, param)
        kept = (
            self._cut(part, length) for part, length in zip(parts, _kept_lengths(lengths, room), strict=True)
        )
        kinds = (self.pooling.token_types and self.spec.embedding.token_types) or 1
        ids: list[int] = []
        for token, kind in template:
            tokens = next(kept) if token is None else [token]
            if max(tokens, default=0) >= vocab_size:
                message = f"{what} has token {max(tokens):,}, which only the tokenizer knows. Leave it out."
                raise RequestError(message, param=param)
            offset = vocab_size * min(kind, kinds - 1)
            ids += [each + offset for each in tokens] if offset else tokens
        return ids

    def _check_length(self, length: int, cut: bool, what: str, param: str) -> None:
        if not length:
            raise RequestError(f"{what} has no tokens. Send at least one.", param=param)
        if length > self.context and not cut:
            raise RequestError(
                f"{what} has {length:,} tokens but this model's context is {self.context:,}. "
                "Shorten it, or set truncate.",
                param=param,
                code="context_length_exceeded",
            )


def checked_count(name: str, value: object, most: int | None = None) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) <= (most or math.inf):
        wanted = f"an integer from 1 to {most:,}" if most else "a positive integer"
        raise RequestError(f"{name} must be {wanted}, not {brief(value)}.", param=name)
    return int(value)


def embeddings_of(outputs: Sequence[GenerationOutput], request: Request) -> NDArray[np.float32]:
    rows = np.array([output.embedding for output in outputs], np.float32)
    return rows if request.many else rows.reshape(-1)


def ranking_of(outputs: Sequence[GenerationOutput], top_n: int | None) -> list[RankedDocument]:
    ranked = [RankedDocument(n, each.score) for n, each in enumerate(outputs) if each.score is not None]
    return sorted(ranked, key=lambda document: -document.score)[:top_n]


def _items(value: object, param: str) -> list[object]:
    if not (is_list(value) and isinstance(value, Sequence | np.ndarray) and len(value)):
        raise RequestError(f"{param} must be a list of at least one text, not {brief(value)}.", param=param)
    return list(value)


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """How much of each text is kept. Of a pair, the longer is cut first."""
    if len(lengths) == 1:
        return [room]
    short = min(*lengths, room // 2)
    return [short, room - short] if lengths[0] <= lengths[1] else [room - short, short]


def _embedding(pooling: PoolingConfig, size: int, pooled: PoolerOutput) -> NDArray[np.float32]:
    vector = pooled.vector[:size]
    return vector / np.float32(max(math.hypot(*vector.tolist()), 1e-12) if pooling.normalize else 1)


def _score(pooling: PoolingConfig, pooled: PoolerOutput) -> float:
    first, *others = map(float, pooled.vector)
    logit = first - sum(others)
    return 1 / (1 + math.exp(min(-logit, 700))) if pooling.sigmoid else logit
