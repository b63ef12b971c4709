"""`spurdog chat`."""

import io
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import spurdog
from spurdog.cli.options import llm_arguments, mention_idle_gpu, model_options, say
from spurdog.cli.suggestions import ModelArgument
from spurdog.core.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from spurdog import LLM, Options

_HELP = "Ctrl-C stops a reply, /new forgets the conversation, and Ctrl-D or /quit ends it."
# Every C0 and C1 control character but tab and newline, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


@click.command()
@click.argument("model", cls=ModelArgument)
@click.option("--system", metavar="TEXT", help="The system prompt.  [default: the template's]")
@click.option(
    "--max-tokens", type=int, metavar="N", help="The longest reply.  [default: the rest of the context]"
)
@click.option("--temperature", type=float, metavar="T", help="0 is greedy.  [default: the model's, or 1]")
@click.option("--top-p", type=float, metavar="P", help="Keeps the likeliest tokens that add up to P.")
@click.option("--top-k", type=int, metavar="K", help="Keeps the K likeliest tokens.")
@click.option("--min-p", type=float, metavar="P", help="Keeps tokens at least P times as likely as the best.")
@click.option("--seed", type=int, metavar="N", help="Gives the same replies each time.")
@model_options
def chat(model: str, system: str | None, **flags: Any) -> None:
    """Talk to MODEL, a line at a time.

    Ctrl-C stops a reply, /new forgets the conversation, and Ctrl-D or /quit ends it.
    """
    from spurdog.core.options import SamplingParams

    options: Any = {
        name: flags.pop(name) for name in ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed")
    }
    SamplingParams.of(options)  # Validate the options before any download.
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")

    with spurdog.LLM(model, **llm_arguments(flags)) as llm:
        if llm.info.task != "generate":
            raise ConfigError(
                f"{model} is there to {llm.info.task}, and can't chat. Name one that generates text."
            )
        if not llm.has_chat_template:
            raise ConfigError(
                f"{model} has no chat template. Give one with --chat-template, or use `spurdog run`."
            )
        say(str(llm.info))
        mention_idle_gpu(flags["device"])
        conversation = _Conversation(llm, system, options)
        if sys.stdin.isatty():
            _run_interactive(conversation)
        else:
            # Nobody is there to retry, so an error or Ctrl-C ends the command.
            for line in sys.stdin:
                if not conversation.handle_line(line):
                    break


def _run_interactive(conversation: "_Conversation") -> None:
    on_screen = sys.stdout.isatty()
    if on_screen:
        with suppress(ImportError):
            import readline  # noqa: F401  Gives `input` editing and recall.
    say(_HELP)
    while True:
        line = None
        try:
            if not on_screen:
                click.echo("\n> ", nl=False, err=True)
            else:
                print()
            line = input("> " if on_screen else "")
            if not conversation.handle_line(line):
                return
        except KeyboardInterrupt:
            say("\nCtrl-D or /quit ends the chat." if line is None else "Stopped.")
        except RequestError as error:
            say(f"Error: {_escape_controls(str(error))}")
        except EOFError:
            say("")
            return


class _Conversation:
    def __init__(self, llm: "LLM", system: str | None, options: "Options") -> None:
        self._llm = llm
        self._options = options
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []
        self._context = min(llm.max_context, llm.info.kv_cache_tokens)

    def handle_line(self, line: str) -> bool:
        """Handles one line of input, and returns whether to continue."""
        line = line.rstrip("\r\n")
        command = line.strip()
        if command == "/new":
            self._history.clear()
            say("The conversation is forgotten.")
        elif command != "/quit" and re.fullmatch("/[a-z]+", command):
            raise RequestError(f"There is no command {command}. {_HELP}")
        elif command and command != "/quit":
            self._answer({"role": "user", "content": line})
        return command != "/quit"

    def _answer(self, question: dict[str, str]) -> None:
        kept, text, thinking = self._history_that_fits(question), "", False
        # Submit first, so that a rejected request leaves the history as it was.
        with self._llm.submit_chat([*self._system, *kept, question], **self._options) as handle:
            if lost := (len(self._history) - len(kept)) // 2:
                say(f"The context is full, so the oldest {lost} of {len(self._history) // 2} turns must go.")
            self._history = kept
            try:
                for outputs in handle:
                    last = outputs[0]
                    if last.reasoning_content:
                        thinking = True
                        click.secho(_escape_controls(last.reasoning_content), dim=True, nl=False, err=True)
                    if thinking and last.text and not text:
                        say("\n")
                    text += last.text
                    print(_escape_controls(last.text), end="", flush=True)
            finally:
                # Keep even an empty or interrupted turn, since the next question may refer to it.
                self._history += [question, {"role": "assistant", "content": text}]
                print(flush=True)
        if last.finish_reason == "length":
            full = last.usage.total_tokens >= self._context
            say(f"Cut at {'the end of the context' if full else '--max-tokens'}.")

    def _history_that_fits(self, question: dict[str, str]) -> list[dict[str, str]]:
        """The latest turns that leave room for a reply."""
        reply_tokens = min(self._options.get("max_tokens") or self._context // 4, self._context // 2)
        kept = list(self._history)
        while (
            kept
            and len(self._llm.tokenize_chat([*self._system, *kept, question])) + reply_tokens > self._context
        ):
            del kept[:2]
        return kept


def _escape_controls(text: str) -> str:
    """Escapes terminal control characters one by one, so a sequence split between chunks is caught too."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
