"""`LLM`'s methods that embed and rerank."""

import asyncio
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spurdog.api.base import LoadedModel
from spurdog.api.pooling import PoolingRequests, checked_count, embeddings_of, ranking_of
from spurdog.api.prompts import Prompt, Prompts
from spurdog.core.outputs import RankedDocument, Task
from spurdog.engine.output.handle import GenerationHandle


class Embedding(LoadedModel):
    def embed(
        self,
        texts: Prompt | Prompts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = False,
    ) -> NDArray[np.float32]:
        """A vector for text or token ids, or a row for each of a list of any length.

        Args:
            prompt_name: Which of the checkpoint's prompts, such as "query", goes before each text.
            dimensions: Keeps only the first so many, before any normalization.
            truncate: Cuts a text that is longer than the context, in place of refusing it. A number cuts
                it to that many tokens.
        """
        request = self._pooling_requests("embed").embed_request(texts, prompt_name, dimensions, truncate)
        with self._submit(request, bounded=not request.many) as handle:
            return embeddings_of(handle.read_all(), request)

    async def aembed(
        self,
        texts: Prompt | Prompts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = False,
    ) -> NDArray[np.float32]:
        """`embed` for a coroutine. Cancelling the task ends the work."""
        make = self._pooling_requests("embed").embed_request
        request = await asyncio.to_thread(make, texts, prompt_name, dimensions, truncate)
        with self._submit(request, bounded=not request.many) as handle:
            return embeddings_of(await handle.aread_all(), request)

    def submit_embed(
        self,
        texts: Prompt | Prompts,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool | int = False,
    ) -> GenerationHandle:
        """`submit` for `embed`. Each text has one output, with its `embedding`."""
        return self._submit(
            self._pooling_requests("embed").embed_request(texts, prompt_name, dimensions, truncate)
        )

    def rerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool | int = False
    ) -> list[RankedDocument]:
        """The documents, or the best `top_n`, best first. `truncate` cuts the longer of a pair first."""
        top_n = checked_count("top_n", top_n)
        request = self._pooling_requests("rerank").rerank_request(query, documents, truncate)
        with self._submit(request, bounded=False) as handle:
            return ranking_of(handle.read_all(), top_n)

    async def arerank(
        self, query: str, documents: Sequence[str], *, top_n: int | None = None, truncate: bool | int = False
    ) -> list[RankedDocument]:
        """`rerank` for a coroutine. Cancelling the task ends the work."""
        top_n = checked_count("top_n", top_n)
        make = self._pooling_requests("rerank").rerank_request
        request = await asyncio.to_thread(make, query, documents, truncate)
        with self._submit(request, bounded=False) as handle:
            return ranking_of(await handle.aread_all(), top_n)

    def submit_rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool | int = False
    ) -> GenerationHandle:
        """`submit` for `rerank`. Each document has one output, with its `score`."""
        return self._submit(self._pooling_requests("rerank").rerank_request(query, documents, truncate))

    def _pooling_requests(self, task: Task) -> PoolingRequests:
        self._check_task(task)
        assert self._pooling
        return self._pooling
