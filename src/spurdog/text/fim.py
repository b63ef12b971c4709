"""Fill in the middle: a model's own tokens for it, and the prompts that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from spurdog.text.tokenizer.vocabulary import Vocabulary


class _Tokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_FAMILIES = (
    _Tokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4, OLMo
    _Tokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Tokens("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),  # LFM
    _Tokens("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Tokens("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    _Tokens("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Tokens("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
    _Tokens("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<|reponame|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<|file_separator|>", "<|filename|>", "<file_sep>", "<filename>")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>")
FIM_TOKENS = (
    *(token for each in _FAMILIES for token in each[:3] if isinstance(token, str)),
    *_REPOSITORY,
    *_FILE,
)


def has_fim_tokens(has: Callable[[str], object]) -> bool:
    return _family(has) is not None


def _family(has: Callable[[str], object]) -> _Tokens | None:
    return next((each for each in _FAMILIES if has(each.prefix) and has(each.suffix)), None)


@dataclass(frozen=True)
class FimFormat:
    prefix: int
    suffix: int
    middle: int | None
    suffix_first: bool
    repository: int | None
    file: int | None
    end_ids: frozenset[int]
    """The middle ends at any of these, whichever EOS the checkpoint names for its chats."""

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> Self | None:
        id_of = vocabulary.id_of
        if not (tokens := _family(lambda token: id_of(token) is not None)):
            return None

        def first(*names: str | None) -> int | None:
            return next((token for name in names if name and (token := id_of(name)) is not None), None)

        prefix, suffix = first(tokens.prefix), first(tokens.suffix)
        assert prefix is not None and suffix is not None
        others = first(tokens.middle), first(*_REPOSITORY), first(*_FILE)
        ends = frozenset(each for each in (prefix, suffix, *others, *map(first, _ENDS)) if each is not None)
        return cls(prefix, suffix, others[0], tokens.suffix_first, *others[1:], ends)

    def parts(
        self, prefix: str, suffix: str, middle: str, files: Sequence[tuple[str, str]]
    ) -> list[str | int]:
        """Texts and control tokens. Other files go first, laid out as in repository-level training data."""
        parts: list[str | int | None] = []
        if files and self.file is not None:
            parts += [] if self.repository is None else [self.repository, "project\n"]
            for name, text in (*files, ("current", "")):
                parts += [self.file, f"{name}\n{text}"]
        else:
            prefix = "".join(f"{text}\n\n" for _, text in files) + prefix
        before, after = (self.prefix, prefix), (self.suffix, suffix)
        parts += [*after, *before] if self.suffix_first else [*before, *after]
        return [part for part in (*parts, self.middle, middle) if part is not None]
