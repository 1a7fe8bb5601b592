"""The `nn.Module` that holds all that trains and whose forward pass is the loss, and the functions that load it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from tinct_core.config.optimizers import learning_rates
from tinct_core.engine.checkpoint.state import Checkpoint
from tinct_core.engine.model.adapters.dora import start_magnitudes
from tinct_core.engine.model.adapters.dropout import AdapterDropout
from tinct_core.engine.model.adapters.frozen import FrozenAdapter
from tinct_core.engine.model.adapters.kinds import adapters_disabled
from tinct_core.engine.model.adapters.lora_file import training_adapter_layers
from tinct_core.engine.model.batch import Batch
from tinct_core.engine.model.family import Conditioning, Family, moved_to
from tinct_core.engine.model.loading import ModelFiles
from tinct_core.engine.model.losses import Loss, denoising_loss
from tinct_core.engine.model.methods import make_trainable
from tinct_core.engine.model.packed import PackedTensor, materialize, stored_values
from tinct_core.engine.model.quantization import kept_in_fp32, quantize_and_offload, use_int8_arithmetic
from tinct_core.engine.runtime.device import DTYPES, ComputeDevice
from tinct_core.engine.runtime.heap import MappedFiles
from tinct_core.families.components import Vae
from tinct_core.runs.run import Run


class TrainingModule(nn.Module):
    """Holds the components that run in a training step. Its forward pass gives the loss, and strategies wrap it.

    Each component is a child under the pipeline's name for it, which is how checkpoints name the weights.
    It stays in eval mode, since dropout would draw from the global RNG, whose state differs from layout to layout.
    """

    def __init__(
        self, family: Family, components: Iterable[str], fully_trained: Iterable[str], device: ComputeDevice
    ) -> None:
        """`fully_trained` names the components whose own weights train, with no adapter."""
        super().__init__()
        self.family, self.device = family, device
        for name in components:
            self.add_module(name, family.component(name))
        self.loss: Loss = denoising_loss
        self.training_adapter = FrozenAdapter()
        self.adapter_dropout = AdapterDropout()
        self.memory_format = torch.contiguous_format
        """The memory format of 4-D latents and of the frozen convolutions' weights."""
        self.observed_precision: str | None = None
        """The precision that the last prediction really had."""
        # Layers that a full fine-tune leaves frozen still run, and must have the dtype of those that train.
        # They are kept by id, since FSDP replaces the parameters, and a reference would keep each whole in VRAM.
        self._master_dtype_ids = {id(weight) for name in fully_trained for weight in getattr(self, name).parameters()}
        self._master_dtype_ids.update(*map(kept_in_fp32, self.children()))
        self.eval()

    def forward(self, batch: Batch | Callable[[], Tensor]) -> Tensor:
        """Returns each example's weighted loss, `[B]`. Only `run_inference` passes a function, which is called."""
        if callable(batch):
            return batch()
        batch = batch.map(lambda tensor: tensor.to(self.device.torch_device, non_blocking=True))
        return self.loss(self, batch) * batch.weights

    def predict(self, batch: Batch) -> Tensor:
        """Runs the text encoders and the denoiser in the job's precision. Returns the prediction in fp32."""
        with self.device.autocast():
            conditioning = self.conditioning(batch.captions, batch.conditioning)
            layout = self.memory_format if batch.latents.ndim == 4 else torch.contiguous_format
            latents = batch.latents.contiguous(memory_format=layout)
            prediction = self.family.predict(latents, batch.timesteps, conditioning)
        self.observed_precision = next((name for name, dtype in DTYPES.items() if dtype == prediction.dtype), None)
        return prediction.float()

    def adapters_disabled(self) -> AbstractContextManager[None]:
        """Makes `predict` give what it gave before any adapter was added, without gradients, within the block.

        A distilled base's training adapter stays on, since the adapter learns on top of it.
        """
        return adapters_disabled(self)

    def run_inference(self, function: Callable[[], Tensor]) -> Tensor:
        """Calls a function that runs the components itself, as a pipeline does, with the training adapter off.

        The call goes through `forward`, because FSDP and ZeRO-3 gather sharded weights in hooks around it.
        """
        with self.training_adapter.disabled():
            output: Tensor = self(function)
        return output

    def conditioning(self, captions: Sequence[str], cached: Conditioning) -> Conditioning:
        """Adds the outputs of this module's text encoders, if it has any, to the cached conditioning."""
        live = self.family.encode_text(captions) if self.text_encoders() else {}
        return moved_to(self.device.torch_device, cached) | live

    def denoisers(self) -> list[nn.Module]:
        return [child for name, child in self.named_children() if name in self.family.entry.denoisers]

    def text_encoders(self) -> list[nn.Module]:
        """Lists the text encoders that run in each step. Those whose outputs are cached are not in this module."""
        return [child for name, child in self.named_children() if name in self.family.entry.text_encoders]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def trainable_matrices(self) -> set[str]:
        """Names the parameters that `train.weights` applies to.

        Vectors and embeddings stay in fp32. They are few, and a norm's weight lies near 1, where bf16 is coarse.
        """
        kept = {id(layer.weight) for layer in self.modules() if isinstance(layer, nn.Embedding)}
        kept.update(*map(kept_in_fp32, self.children()))
        return {
            name
            for name, parameter in self.trainable().items()
            if sum(side > 1 for side in parameter.shape) > 1 and id(parameter) not in kept
        }

    def blocks(self) -> list[nn.Module]:
        """Lists the units of sharding, inner ones first: the blocks that each model's `_no_split_modules` names."""
        return [
            module
            for component in self.children()
            for module in component.modules()
            if type(module).__name__ in getattr(component, "_no_split_modules", ())
        ][::-1]

    def to_device(
        self,
        module: nn.Module,
        master_dtype: torch.dtype = torch.float32,
        skip: Callable[[nn.Parameter], bool] = lambda parameter: False,
    ) -> None:
        """Moves the weights of this module, or of one of its blocks, from their mapped files to the device.

        Those that train get `master_dtype`, and frozen ones the job's precision. It goes one tensor at a time and
        releases each one's pages, so that the host never holds the whole model.
        """
        device, files = self.device.torch_device, MappedFiles()
        for parameter in module.parameters():
            if not skip(parameter):
                is_master = parameter.requires_grad or id(parameter) in self._master_dtype_ids
                dtype = master_dtype if is_master else self.device.dtype
                # Optimizers and strategies need the weights that train to be contiguous.
                layout = self.memory_format if parameter.ndim == 4 and not is_master else torch.contiguous_format
                stored = parameter.data
                if isinstance(stored, PackedTensor):
                    parameter.data = materialize(stored, device, dtype).to(device, memory_format=layout)
                else:
                    parameter.data = stored.to(device, dtype, copy=parameter.requires_grad, memory_format=layout)
                if parameter.data_ptr() != stored.data_ptr():
                    files.release_pages(stored_values(stored))
        for buffer in module.buffers():
            buffer.data = materialize(buffer.data).to(device, copy=True)  # A view would keep the whole file mapped.

    def use_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Makes these tensors the weights that train, without copying them. Raises `KeyError` if one is missing."""
        remaining = self.trainable()
        for name, tensor in weights:
            parameter = remaining.pop(name)
            parameter.data = tensor.view_as(parameter)
        if remaining:
            raise KeyError(f"the checkpoint has no {next(iter(remaining))}")


def build_training_module(
    run: Run, model: ModelFiles, dtypes: Mapping[str, torch.dtype], device: ComputeDevice
) -> TrainingModule:
    """Loads the components in `dtypes` on the CPU and applies the job's method. A VAE stays outside the module."""
    family = model.load(dtypes)
    trained = learning_rates(run.job, family.entry)
    make_trainable(family, run, trained)
    components = [name for name in dtypes if name not in family.entry.with_role(Vae)]
    return TrainingModule(family, components, trained if run.job.method.is_full else (), device)


def live_encoders(run: Run) -> tuple[str, ...]:
    """Names the text encoders that run in each step, because the job may train them."""
    return run.manifest.base.entry.trainable_encoders if run.job.method.text_encoder else ()


def cached_encoders(run: Run) -> list[str]:
    """Names the text encoders whose outputs are cached before training."""
    return [name for name in run.manifest.base.entry.text_encoders if name not in live_encoders(run)]


def load_mapped_module(run: Run, model: ModelFiles, device: ComputeDevice) -> TrainingModule:
    """Builds the module on memory-mapped weights in their stored dtypes, which the ranks share until `to_device`."""
    dtypes = {name: model.stored_dtype(name) for name in (*model.base.entry.denoisers, *live_encoders(run))}
    for_previews = {"vae": torch.float32} if run.job.samples.prompts else {}
    return build_training_module(run, model, dtypes | for_previews, device)


def restore_module(
    training_module: TrainingModule,
    run: Run,
    model: ModelFiles,
    checkpoint: Checkpoint | None,
    base_on_host: float,
    *,
    keeps_packed: bool = False,
) -> None:
    """Gives a mapped module its starting weights, training adapter and dropout, and quantizes or offloads its base.

    `base_on_host` and `keeps_packed` are the execution plan's.
    """
    device, quantize = training_module.device, run.job.model.quantize
    if checkpoint:
        training_module.use_weights(checkpoint.weights())
    else:
        start_magnitudes(training_module, run, device.torch_device)
    frozen = training_adapter_layers(run, model, training_module.family)
    if quantize != "none" or base_on_host or keeps_packed:
        for denoiser in training_module.denoisers():
            quantize_and_offload(
                denoiser, device.torch_device, device.dtype, quantize, on_host=base_on_host, keeps_packed=keeps_packed
            )
    if quantize == "w8a8":
        use_int8_arithmetic(training_module, run.manifest.outlier_layers or ())
    training_module.training_adapter.attach(training_module, frozen, device)
    training_module.adapter_dropout.attach(training_module, run.job, device.torch_device)
