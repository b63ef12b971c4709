"""Ends a completion at the end of a line, by its indentation or by the time."""


class LineCutter:
    def __init__(self, least_indent: int) -> None:
        self.has_cut = False
        self._least_indent = least_indent
        self._indent: str | None = None
        """The blanks that a later line has begun with, held until it is known to be indented enough."""

    def push(self, text: str, is_late: bool, is_last: bool) -> str:
        """Gives the text that is kept. If it `is_late`, the line in progress is the last."""
        kept = []
        for char in text:
            if self.has_cut:
                break
            if self._indent is not None:
                if char in " \t":
                    self._indent += char
                    continue
                if len(self._indent) < self._least_indent:
                    self.has_cut = True
                    break
                kept.append(self._indent)
            kept.append(char)
            self._indent = "" if char == "\n" else None
            self.has_cut = char == "\n" and is_late
        if is_last and not self.has_cut:
            kept.append(self._indent or "")
        return "".join(kept)
