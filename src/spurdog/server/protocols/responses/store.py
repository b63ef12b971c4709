"""Stored responses, in memory. Those that were used least recently go first."""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from spurdog import ConfigError
from spurdog.server.http.errors import APIError

DEFAULT_STORE_MIB = 256
MAX_CONVERSATION_BYTES = 2**26
_ENTRY_BYTES = 512
"""What an entry takes besides its JSON."""
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d+")


class _Entry(NamedTuple):
    response: bytes
    inputs: bytes
    """Every item before the response's output, so that no entry needs another."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.inputs) + _ENTRY_BYTES


class ResponseStore:
    """Any thread may use it."""

    def __init__(self, mebibytes: int) -> None:
        if type(mebibytes) is not int or mebibytes < 0:
            raise ConfigError(f"The response store's size must be 0 or more MiB, not {mebibytes!r}.")
        self.limit = mebibytes * 2**20
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def encode(self, items: Sequence[object]) -> bytes | None:
        """What `add` takes as a request's inputs, or None if they are too large to store."""
        inputs = to_json(items, inf_nan_mode="null")
        return inputs if len(inputs) <= min(self.limit // 2, MAX_CONVERSATION_BYTES) else None

    def add(self, response_id: str, response: object, inputs: bytes) -> None:
        entry = _Entry(to_json(response), inputs)
        with self._lock:
            self._entries[response_id] = entry
            self._size += entry.size
            while self._size > self.limit:
                self._size -= self._entries.popitem(last=False)[1].size

    def response(self, response_id: str) -> bytes:
        return self._get(response_id, None).response

    def conversation(self, response_id: str) -> list[Any]:
        """The items up to that response's end."""
        entry = self._get(response_id, "previous_response_id")
        return [*from_json(entry.inputs), *from_json(entry.response)["output"]]

    def item(self, item_id: str, param: str) -> Any:
        """An output item's id holds its response's."""
        found = _ITEM_ID.fullmatch(item_id)
        entry = self._entries.get(f"resp_{found[1]}") if found else None
        for item in from_json(entry.response)["output"] if entry else ():
            if item["id"] == item_id:
                return item
        message = f"No stored response has the item {item_id!r:.100}. Send the item itself."
        raise APIError(400, message, code="item_not_found", param=param)

    def delete(self, response_id: str) -> None:
        self._get(response_id, None)
        with self._lock:
            if entry := self._entries.pop(response_id, None):
                self._size -= entry.size

    def _get(self, response_id: str, param: str | None) -> _Entry:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
                return self._entries[response_id]
        message = (
            f"The response {response_id!r:.100} is not stored. This server keeps its latest "
            f"{self.limit // 2**20:,} MiB of them, until it stops. Send the whole conversation in input."
        )
        raise APIError(
            400 if param else 404, message, code=f"{'previous_' * bool(param)}response_not_found", param=param
        )
