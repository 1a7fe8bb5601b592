"""What the probes of the base model share: their inputs, and the manifest that keeps their answers.

They run in fp32 and unquantized, so that no hardware changes an answer.
"""

from dataclasses import replace

from torch import Tensor

from tinct_core.engine.data.cache import LatentCache, TextCache
from tinct_core.engine.data.examples import Examples, View
from tinct_core.engine.model.family import Conditioning, crop_conditioning, moved_to
from tinct_core.engine.parallel.context import RankContext
from tinct_core.system.files import write_text

PICTURES = 2
"""How many of the run's pictures a probe measures on."""


class ProbeInputs:
    """A few of the run's pictures with their captions. All ranks must make it, since they share the encoding."""

    def __init__(self, context: RankContext) -> None:
        run = context.run
        self.model = replace(context.model, options=context.model.options.model_copy(update={"quantize": "none"}))
        self.device = context.device.torch_device
        exact = replace(context, model=self.model, device=replace(context.device, precision="fp32"))
        # They are pictures that the run will show, since training needs their latents anyway.
        shown = Examples(run.job.model_copy(update={"prior": None}), run.manifest.pictures, []).views(run.steps)
        self.views = sorted(shown, key=lambda view: view[0].sha256)[:PICTURES]
        self._latents, self._text = LatentCache(exact), TextCache(exact, self.model.base.entry.text_encoders)
        self._latents.fill(self.views)
        self._text.fill(picture.caption for picture, _ in self.views)
        context.reporter.stage("preparing")

    def latents(self, view: View, side: int) -> Tensor:
        """Returns the centre of a view's latents, `[C, H, W]`, with no side above `side`."""
        latents = self._latents.get(*view).mean
        top, left = (max(0, (length - side) // 2) for length in latents.shape[1:])
        return latents[:, top : top + side, left : left + side]

    def conditioning(self, *views: View) -> Conditioning:
        """Returns the views' conditioning as one batch, on the device."""
        text = self._text.get([picture.caption for picture, _ in views])
        return moved_to(self.device, text | crop_conditioning([crop for _, crop in views]))


def keep_in_manifest(context: RankContext, **answers: object) -> None:
    """Changes these fields of the manifest, from which later attempts and the export take them."""
    run, before = context.run, context.run.manifest
    run.manifest = before.model_copy(update=answers)
    if context.peers.is_first and run.manifest != before:
        run.exit_if_superseded()
        write_text(run.manifest_file, run.manifest.model_dump_json())
