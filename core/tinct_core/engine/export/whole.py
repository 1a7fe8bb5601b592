"""What the formats of a full fine-tune share."""

import torch

from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.export.formats import Format
from tinct_core.engine.families.base import Family
from tinct_core.engine.trainee import assemble


class WholeModel(Format):
    def trained(self, checkpoint: Checkpoint, vae: torch.dtype) -> Family:
        """The whole pipeline with the checkpoint's weights, in the output's format."""
        trainee = assemble(self.run.job, self.model, self.predicting_parts(self.dtype) | {"vae": vae}, self.device)
        trainee.use_weights((name, tensor.to(self.dtype)) for name, tensor in checkpoint.weights())
        return trainee.family

    def base_dtype(self, computing: torch.dtype) -> torch.dtype:
        return self.dtype
