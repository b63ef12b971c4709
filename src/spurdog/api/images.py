"""`LLM`'s arguments about images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spurdog.core.bundle import IMAGE_PROCESSOR, Bundle
from spurdog.core.config import check_count
from spurdog.core.errors import ConfigError
from spurdog.core.files import read_object
from spurdog.images.sources import MediaPolicy
from spurdog.text.processor import TextProcessor

if TYPE_CHECKING:
    from spurdog.images.prompt import ImageSupport

DEFAULT_MAX_IMAGES = 100


@dataclass(frozen=True)
class ImageConfig:
    max_images: int
    processor_kwargs: Mapping[str, Any]
    policy: MediaPolicy

    @classmethod
    def of(
        cls, max_images: int | None, kwargs: object, domains: Sequence[str] | None, folder: str | Path | None
    ) -> "ImageConfig":
        check_count("max_images", max_images, least=0)
        if not isinstance(kwargs, Mapping | None):
            raise ConfigError(f"mm_processor_kwargs must be a dict, not {type(kwargs).__name__}.")
        most = DEFAULT_MAX_IMAGES if max_images is None else max_images
        return cls(most, kwargs or {}, MediaPolicy(domains or (), folder))

    def support(self, bundle: Bundle, processor: TextProcessor) -> "ImageSupport | None":
        if not (tower := bundle.vision):
            if self.processor_kwargs:
                raise ConfigError("mm_processor_kwargs is for a model that takes images. Leave it out.")
            return None
        from spurdog.images.processors import make_processor
        from spurdog.images.prompt import ImageSupport

        assert tower.model.spec.projector
        stored = read_object(tower.text / IMAGE_PROCESSOR)
        own = make_processor(stored, self.processor_kwargs, tower.model.spec.projector)
        return ImageSupport(
            own, self.policy, self.max_images, bundle.model.spec.max_context, processor.token_id
        )
