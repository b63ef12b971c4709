"""One sequence's output so far, and the rules that end it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from spurdog.core.options import SamplingParams
from spurdog.core.outputs import FinishReason, GenerationOutput, ToolCall, TopLogprobs, Usage
from spurdog.core.step import PoolerOutput, SampledToken
from spurdog.core.text import Detokenizer, OutputFormat, Parser, Piece, Tokenizer


class _Decoding(NamedTuple):
    detokenizer: Detokenizer
    for_offsets: Detokenizer | None
    """Text held back for a stop string would skew the offsets, so those are measured without stops."""
    parser: Parser | None


class Reply:
    """Its stream's lock guards it.

    Each `append`, and a `cancel`, is one event with one piece of text. Only the last can lack a token,
    so one number is a position in all the lists. They hold no object that the garbage collector would have
    to visit for each token, unless there is a parser.
    """

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        max_tokens: int,
        tokenizer: Tokenizer,
        output_format: OutputFormat,
        seed: int = 0,
    ) -> None:
        self.cached_tokens, self._seed = 0, seed
        self.finish_reason: FinishReason | None = None
        self.max_tokens = max_tokens
        self._stops, self.end_ids = output_format.endings or output_format.endings_for(
            params, tokenizer.eos_ids
        )
        self.prompt_scores: list[SampledToken] = []
        self.pooled: PoolerOutput | None = None
        self._prompt, self._params, self._output_format = prompt, params, output_format
        self._tokenizer: Tokenizer | None = tokenizer
        self._decoding: _Decoding | None = None
        """Only from the first token to the last, since a request may queue or keep thousands of replies."""
        self._stop_reason: str | int | None = None
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._tops: list[TopLogprobs] = []
        self._texts: list[str] = []
        self._pieces: list[Piece] = []
        """The parser's."""
        self._offsets: list[int] = []
        self._chars = self._forgotten = 0

    @property
    def events(self) -> int:
        return len(self._texts)

    def append(self, sampled: SampledToken) -> bool:
        """Takes the next token, and says whether it is part of the reply."""
        assert self._tokenizer, "The reply has finished."
        token, self.pooled = sampled.token, sampled.pooled
        if not self.max_tokens:
            self._finish(None, "", "length")
            return False
        if token in self.end_ids:
            return self._end(sampled, self._tokenizer)
        self._decoding = self._decoding or self._start_decoding(self._tokenizer)
        detokenizer, for_offsets, parser = self._decoding
        text = detokenizer.push(token, len(self._tokens) >= self._params.min_tokens)
        self._keep(sampled)
        self._chars += len(for_offsets.push(token) if for_offsets else text)
        if detokenizer.stopped is not None:
            self._finish(None, text, "stop")  # If the token is a marker, it is part of the stop string.
        elif len(self._tokens) == self.max_tokens:
            self._finish(token, text, "length")
        elif parser:
            self._add(parser.push(token, text, False))
        else:
            self._texts.append(text)
        return True

    def cancel(self) -> None:
        self._finish(None, "", "length")
        self.finish_reason, self._stop_reason = "length", "cancelled"

    def since(self, event: int, fingerprint: str = "") -> GenerationOutput:
        scored = not event and len(self.prompt_scores) == len(self._prompt) - 1
        scores, pieces = self.prompt_scores if scored else [], self._pieces[event:]
        return GenerationOutput(
            generated_ids=self._tokens[event:],
            generated_log_probs=self._logprobs[event:],
            text="".join(self._texts[event:]),
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            top_logprobs=self._tops[event:],
            text_offsets=self._offsets[event:],
            usage=Usage(len(self._prompt), len(self._tokens), self.cached_tokens),
            reasoning_content="".join([piece.reasoning for piece in pieces]) if pieces else "",
            tool_calls=_joined(pieces) if pieces else [],
            prompt_token_ids=[] if event else list(self._prompt),
            prompt_logprobs=[score.logprob for score in scores] if scores else [],
            prompt_top_logprobs=[score.top for score in scores] if scores else [],
            embedding=self._output_format.embed(self.pooled)
            if self.pooled and self._output_format.embed
            else None,
            score=self._output_format.score(self.pooled)
            if self.pooled and self._output_format.score
            else None,
            prompt_ranks=[score.rank for score in scores] if scores else [],
            seed=self._seed,
            system_fingerprint=fingerprint,
        )

    def forget_alternatives(self, end: int) -> None:
        """Frees the top logprobs of the tokens before event `end`."""
        if self._params.top_logprobs:
            read = slice(self._forgotten, end)
            self._tops[read] = [()] * len(self._tops[read])
            self._forgotten = end

    def _keep(self, sampled: SampledToken) -> None:
        self._tokens.append(sampled.token)
        self._logprobs.append(sampled.logprob)
        self._tops.append(sampled.top)
        self._offsets.append(self._chars)

    def _end(self, sampled: SampledToken, tokenizer: Tokenizer) -> bool:
        """Takes EOS or a stop token, and says whether it is kept."""
        params, token, text = self._params, sampled.token, ""
        if params.include_eos:
            self._keep(sampled)
        if params.include_stop_str_in_output:
            self._decoding = self._decoding or self._start_decoding(tokenizer)
            text = self._decoding.detokenizer.push(token, False)
        self._finish(None, text, "stop")
        if token in params.stop_token_ids:
            self._stop_reason = token
            if token not in tokenizer.eos_ids:
                self.finish_reason = self._reason_for_a_stop()
        return params.include_eos

    def _start_decoding(self, tokenizer: Tokenizer) -> _Decoding:
        markers, parser = self._output_format.markers, self._output_format.parser
        skips = self._params.skip_special_tokens
        return _Decoding(
            tokenizer.detokenizer(self._prompt, self._stops, markers, skips),
            tokenizer.detokenizer(self._prompt, (), markers, skips) if self._stops else None,
            parser() if parser else None,
        )

    def _add(self, piece: Piece) -> None:
        self._texts.append(piece.text)
        if self._output_format.parser:
            self._pieces.append(piece)

    def _finish(self, token: int | None, text: str, reason: FinishReason) -> None:
        piece = Piece()
        if self._decoding:
            detokenizer, _, parser = self._decoding
            if detokenizer.stopped is None:
                text += detokenizer.flush()
            if self._params.include_stop_str_in_output:
                text += detokenizer.withheld
            piece = parser.push(token, text, True) if parser else Piece(text)
            self._stop_reason = detokenizer.stopped
        self._add(piece)
        # A finished reply's handle must not keep a closed model's tokenizer alive.
        self._decoding = self._tokenizer = None
        if self._stop_reason is not None:
            reason = self._reason_for_a_stop()
        elif reason == "stop" and any(piece.calls for piece in self._pieces):
            reason = "tool_calls"
        self.finish_reason = reason

    def _reason_for_a_stop(self) -> FinishReason:
        """A stop can cut a grammar short anywhere, and "stop" promises that the grammar is satisfied."""
        is_free = self._output_format.free_text and not any(piece.calls for piece in self._pieces)
        return "stop" if is_free or not self._output_format.matcher else "length"


def _joined(pieces: Sequence[Piece]) -> list[ToolCall]:
    parts = (call for piece in pieces for call in piece.calls)
    groups = [list(group) for _, group in groupby(parts, lambda call: call.index)]
    return [replace(group[0], arguments="".join(call.arguments for call in group)) for group in groups]
