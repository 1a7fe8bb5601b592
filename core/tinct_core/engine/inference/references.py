"""Embeds the training pictures that previews are compared with."""

from collections.abc import Callable, Iterator

from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from tinct_core.engine.data.cache import cache_path
from tinct_core.engine.parallel.context import RankContext
from tinct_core.system.caches import mark_used
from tinct_core.system.files import atomic_file

MAX_REFERENCES = 256


def embedded_references(context: RankContext, embed: Callable[[Image.Image], Tensor], key: object) -> Iterator[Tensor]:
    """Yields what `embed` makes of each training picture, from the cache if it is there under `key`.

    Of too many pictures, those with the lowest hashes are a fixed sample.
    """
    pictures = {picture.sha256: picture for picture in context.run.manifest.pictures}
    for digest, picture in sorted(pictures.items())[:MAX_REFERENCES]:
        path = cache_path(context.cache / "likeness", ".safetensors", key, digest, picture.background)
        mark_used(context.cache, [path])
        if not path.exists():
            context.reporter.heartbeat()
            with atomic_file(path) as partial:
                save_file({"embedding": embed(picture.decoded(context.run.pictures.joinpath)[0])}, partial)
        yield load_file(path)["embedding"]
