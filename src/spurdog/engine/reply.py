"""One sequence's output so far, and the rules that end it."""

from collections.abc import Sequence

from spurdog.core.options import Params
from spurdog.core.outputs import FinishReason, GenerationOutput, Usage
from spurdog.core.step import Choice
from spurdog.core.text import Codec


class Reply:
    """Its stream's lock guards it.

    Each `append`, and a `cancel`, is one event with one piece of text. Only the last can lack a token,
    so one number is a position in all the lists.
    """

    def __init__(self, prompt: Sequence[int], params: Params, room: int, codec: Codec) -> None:
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | None = None
        self.room = room
        self.end_ids = frozenset() if params.ignore_eos else codec.eos_ids
        self._detokenizer = codec.detokenizer(prompt, params.stop)
        # Text held back for a stop string would skew the offsets, so those are measured without stops.
        self._ruler = codec.detokenizer(prompt) if params.stop else None
        self._choices: list[Choice] = []
        self._pieces: list[str] = []
        self._offsets: list[int] = []
        self._chars = 0

    @property
    def events(self) -> int:
        return len(self._pieces)

    def append(self, choice: Choice) -> bool:
        """Takes the next token, and says whether it is part of the reply."""
        if choice.token in self.end_ids:
            self._finish("", "stop")
            return False
        piece = self._detokenizer.push(choice.token)
        self._choices.append(choice)
        self._offsets.append(self._chars)
        self._chars += len(self._ruler.push(choice.token) if self._ruler else piece)
        if self._detokenizer.stopped is not None:
            self._finish(piece, "stop")
        elif len(self._choices) == self.room:
            self._finish(piece, "length")
        else:
            self._pieces.append(piece)
        return True

    def cancel(self) -> None:
        self._finish("", "length")
        self.finish_reason, self._stop_reason = "length", "cancelled"

    def since(self, event: int) -> GenerationOutput:
        choices = self._choices[event:]
        return GenerationOutput(
            generated_ids=[choice.token for choice in choices],
            generated_log_probs=[choice.logprob for choice in choices],
            text="".join(self._pieces[event:]),
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            top_logprobs=[choice.top for choice in choices],
            text_offsets=self._offsets[event:],
            usage=Usage(self.prompt_tokens, len(self._choices), self.cached_tokens),
        )

    def _finish(self, piece: str, reason: FinishReason) -> None:
        if self._detokenizer.stopped is None:
            piece += self._detokenizer.flush()
        self._pieces.append(piece)
        self._stop_reason = self._detokenizer.stopped
        self.finish_reason = reason if self._stop_reason is None else "stop"
