"""Which picture fills which slot of which step.

Epochs follow one another in one endless sequence, and each step takes the next `batch_size` of it. So every batch
is full, and every picture is seen equally often and counts the same, however uneven the buckets are.
"""

from collections.abc import Sequence
from functools import lru_cache

from tinct_core.data.records import Picture
from tinct_core.engine.chance import generator


class Order:
    def __init__(self, pictures: Sequence[Picture], batch_size: int, seed: int) -> None:
        self._views = [picture for picture in pictures for _ in range(picture.repeats)]
        self._batch_size, self._seed = batch_size, seed
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def at(self, position: int) -> Picture:
        epoch, index = divmod(position, len(self._views))
        return self._epoch(epoch)[index]

    def _shuffle(self, epoch: int) -> list[Picture]:
        """A random order in which most batches lie in one bucket, since those take one forward pass."""
        chance = generator(self._seed, "order", epoch)
        views = [self._views[index] for index in chance.permutation(len(self._views))]
        rank = {bucket: chance.random() for bucket in sorted({view.bucket for view in views})}
        views.sort(key=lambda view: rank[view.bucket])

        size = self._batch_size
        start = -epoch * len(views) % size  # These complete the batch that the last epoch began.
        whole = max(0, len(views) - start) // size
        batches = [views[first : first + size] for first in start + size * chance.permutation(whole)]
        return [*views[:start], *(view for batch in batches for view in batch), *views[start + whole * size :]]
