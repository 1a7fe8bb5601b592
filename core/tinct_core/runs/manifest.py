"""The manifest records an accepted job's base model and pictures. Training reads it, never the user's folders."""

import math

from tinct_core.config.job import Job
from tinct_core.data.records import Picture, Skipped
from tinct_core.models import Base
from tinct_core.models.lora.checks import StartingLora
from tinct_core.system.stored import Stored

FORMAT = 4


class Manifest(Stored):
    """A run's inputs. Its format number also covers the run's job.toml and metrics.jsonl."""

    FILE = "manifest.json"
    NEWEST = FORMAT
    base: Base
    pictures: list[Picture]
    class_pictures: list[Picture]
    held_out: list[Picture] = []
    """The pictures for the validation loss."""
    start: StartingLora | None = None
    """The LoRA of `method.start_from`."""
    skipped: list[Skipped]
    outlier_layers: list[str] | None = None
    """With `w8a8`, the layers that keep only their weights in int8. None until they have been measured."""

    @property
    def epoch_size(self) -> int:
        """The number of pictures in one epoch, with repeats."""
        return sum(picture.repeats for picture in self.pictures)

    @property
    def files(self) -> int:
        """The number of training pictures, counting each once however many resolutions it has."""
        return len({(picture.source, picture.file) for picture in self.pictures})

    def contents(self) -> dict[str, list[object]]:
        """Returns what identifies the inputs apart from their paths, by the option that names them."""
        return {
            "data": [picture.content for picture in (*self.pictures, *self.held_out)],
            "prior.path": [picture.content for picture in self.class_pictures],
            "method.start_from": [self.start.sha256] if self.start else [],
        }

    def steps(self, job: Job) -> int:
        return job.train.steps or math.ceil((job.train.epochs or 1) * self.epoch_size / job.train.batch_size)

    def class_pictures_to_generate(self, job: Job) -> int:
        """Returns how many class pictures the base must generate."""
        return max(0, job.prior.images - len(self.class_pictures)) if job.prior and job.has_class_pictures else 0
