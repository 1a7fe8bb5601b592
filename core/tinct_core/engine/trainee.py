"""The one module that holds all that trains, and whose forward pass is the loss."""

import warnings
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from tinct_core.engine.batches import Batch
from tinct_core.engine.checkpoint import Checkpoint
from tinct_core.engine.families.base import Family
from tinct_core.engine.hardware import Device
from tinct_core.engine.loading import ModelFiles
from tinct_core.engine.methods import make_trainable, trains_base
from tinct_core.job import Job
from tinct_core.recipe import learning_rates


class Trainee(nn.Module):
    """It stays in eval mode: dropout would draw from the global generator, which no two layouts share."""

    def __init__(self, family: Family, parts: Iterable[str], device: Device) -> None:
        super().__init__()
        self.family, self.device = family, device
        for part in parts:
            self.add_module(part, family.part(part))
        self.eval()

    def forward(self, batch: Batch) -> Tensor:
        """Each example's weighted loss."""
        place = self.device.place
        with self.device.autocast():
            if batch.text is None:
                text = self.family.encode_text(batch.captions)
            else:
                text = {name: tensor.to(place) for name, tensor in batch.text.items()}
            prediction = self.family.predict(batch.latents.to(place), batch.timesteps.to(place), text, batch.crops)
        errors = (prediction.float() - batch.targets.to(place)).square().flatten(1).mean(1)
        return errors * batch.weights.to(place)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        remaining = self.trainable()
        for name, tensor in weights:
            remaining.pop(name).copy_(tensor)
        if remaining:
            raise KeyError(f"the checkpoint has no {next(iter(remaining))}")

    def enable_gradient_checkpointing(self) -> None:
        for part in self.children():
            if enable := getattr(part, "gradient_checkpointing_enable", None):
                with warnings.catch_warnings(action="ignore"):  # Its new name is not in transformers 5.17.
                    enable({"use_reentrant": False})
                # transformers recomputes only those layers that are in training mode themselves.
                for module in part.modules():
                    module.training = hasattr(module, "gradient_checkpointing")
            else:
                part.enable_gradient_checkpointing()  # type: ignore[operator]


def assemble(job: Job, model: ModelFiles, dtypes: Mapping[str, torch.dtype], device: Device) -> Trainee:
    """The base with the job's method applied, on the host. The VAE, if loaded, is in the family only."""
    family = model.load(dtypes)
    make_trainable(family, job, learning_rates(job, model.base))
    return Trainee(family, [part for part in dtypes if part != "vae"], device)


def build_trainee(job: Job, model: ModelFiles, device: Device, checkpoint: Checkpoint | None) -> Trainee:
    entry = model.base.entry
    parts = [entry.denoiser, *(entry.text_encoders if job.method.text_encoder else ())]
    dtypes = dict.fromkeys(parts, device.dtype)
    if trains_base(job):
        dtypes |= dict.fromkeys(learning_rates(job, model.base), torch.float32)
    if job.samples.prompts:
        dtypes["vae"] = torch.float32
    trainee = assemble(job, model, dtypes, device)
    if checkpoint:
        trainee.load_weights(checkpoint.weights())
    return trainee
