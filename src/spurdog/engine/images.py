"""Runs the vision tower between steps, for the sequences that wait for it, and caches its results."""

from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from spurdog.core.errors import ConfigError, EngineError, RequestError, SpurdogError
from spurdog.core.images import Crop, Floats, Image, ImageEncoder
from spurdog.engine.scheduler import Scheduler
from spurdog.engine.sequence import SequenceState
from spurdog.engine.thread_pool import ThreadPool

CACHE_BYTES = 2**28
_MAX_ENCODED = 16
"""The vision tower rests while this many prompts wait with their embeddings, which take much memory."""
_Key = tuple[bytes, object]
"""An image's hash, and what its users must have in common to share its embeddings."""


@dataclass(eq=False)
class _Job:
    image: Image
    waiting: dict[SequenceState, None] = field(default_factory=dict)
    crops: Future[Sequence[Crop]] | None = None
    pieces: Generator[None, None, Floats] | None = None


class ImageQueue:
    """The oldest image and the smallest take turns, so that a small one doesn't wait for a large one.

    Only the engine's thread uses it.
    """

    def __init__(self, encoder: ImageEncoder, caching: bool, wake: Callable[[object], None]) -> None:
        self.pieces = 0
        """How many have run."""
        self.waiting: set[SequenceState] = set()
        self._encoder, self._caching, self._wake = encoder, caching, wake
        self._jobs: dict[_Key, _Job] = {}
        self._cache: OrderedDict[_Key, Floats] = OrderedDict()
        self._cached_bytes = 0
        self._threads = ThreadPool("spurdog-images", 2)

    def take_from(self, scheduler: Scheduler) -> bool:
        """Says whether the vision tower has work, or this has just changed what can be scheduled."""
        arrived, scheduler.needing_images = scheduler.needing_images, []
        for sequence in arrived:
            if self.add(sequence):
                self.waiting.add(sequence)
            else:
                scheduler.resume(sequence)
        if arrived or not self.is_ready:
            return bool(arrived)
        prompts = (each.prompt for each in scheduler.waiting if each.prompt.images)
        return sum(prompt.images[-1].image.embeddings is not None for prompt in prompts) < _MAX_ENCODED

    def add(self, sequence: SequenceState) -> bool:
        """Queues the next image that it lacks, and says whether there is one."""
        while sequence.missing_images:
            image = sequence.missing_images[0]
            key = image.key, sequence.extra_keys.get("cache_salt") if self._caching else sequence.job.stream
            if image.embeddings is None and key not in self._cache:
                self._jobs.setdefault(key, _Job(image)).waiting[sequence] = None
                return True
            if image.embeddings is None:
                self._cache.move_to_end(key)
                image.embeddings = self._cache[key]
            del sequence.missing_images[0]
        return False

    def drop_unwanted(self) -> None:
        self.waiting = {each for each in self.waiting if each.missing_images}
        for key, job in list(self._jobs.items()):
            job.waiting = {each: None for each in job.waiting if each.missing_images}
            if not job.waiting:
                del self._jobs[key]

    @property
    def is_ready(self) -> bool:
        """Whether a piece can run. If it must wait for an image to be decoded, it wakes the engine then."""
        return bool(self._next())

    def run_piece(self) -> tuple[list[SequenceState], SpurdogError | None]:
        """Gives the sequences that it leaves with all their images, or else that fail, and their error."""
        self.drop_unwanted()
        if not (found := self._next()):
            return [], None
        key, job = found
        self.pieces += 1
        try:
            assert job.crops
            job.pieces = job.pieces or self._encoder.encode(job.crops.result())
            next(job.pieces)
            return [], None
        except StopIteration as done:
            embeddings = done.value
        except (ConfigError, RequestError) as error:  # Its memory can't be had, or its file is bad after all.
            return list(self._jobs.pop(key).waiting), EngineError(f"An image couldn't be encoded. {error}")
        del self._jobs[key]
        self._keep(key, embeddings)
        for sequence in job.waiting:
            for image in sequence.missing_images:
                if image.key == job.image.key:
                    image.embeddings = embeddings
        return [sequence for sequence in job.waiting if not self.add(sequence)], None

    def clear_cache(self) -> None:
        self._cache.clear()
        self._cached_bytes = 0

    def close(self) -> None:
        self._jobs.clear()
        self.clear_cache()
        self._threads.close()
        self._encoder.close()

    def _next(self) -> tuple[_Key, _Job] | None:
        if not self._jobs:
            return None
        jobs = self._jobs.items()
        turns = [next(iter(jobs)), min(jobs, key=lambda each: each[1].image.num_tokens)]
        ready = [(key, job) for key, job in turns if self._crops(job).done()]
        return ready[self.pieces % len(ready)] if ready else None

    def _crops(self, job: _Job) -> Future[Sequence[Crop]]:
        if not job.crops:
            future = job.crops = Future()
            future.add_done_callback(self._wake)

            def prepare() -> None:
                try:
                    future.set_result(job.image.crops())
                except Exception as error:
                    future.set_exception(RequestError(str(error) or type(error).__name__))

            self._threads.submit(prepare)
        return job.crops

    def _keep(self, key: _Key, embeddings: Floats) -> None:
        if self._caching and embeddings.nbytes <= CACHE_BYTES:
            self._cache[key] = embeddings
            self._cached_bytes += embeddings.nbytes
            while self._cached_bytes > CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
