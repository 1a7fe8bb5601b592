"""Declares every option of a job, once. The job file, the REST schema, the form and docs/options.md come from here.

A field's docstring is the users' help. options.py explains the marks in the annotations.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from tinct_core.config.options import MutableOnResume, OnlyIf, PathTo, Section, computed_default
from tinct_core.config.values import (
    Alpha,
    Colour,
    HubId,
    LearningRate,
    Location,
    Name,
    Pattern,
    Precision,
    Probability,
    Prompt,
    Rank,
    Side,
    Sides,
    Steps,
    Suffix,
    sides,
    single_line,
)
from tinct_core.families.catalog import FAMILIES

DATASET_PREFIX = "dataset:"
UNET = OnlyIf("family", tuple(name for name in sorted(FAMILIES) if not FAMILIES[name].flow))
CLIP_SKIP = OnlyIf("family", tuple(name for name in sorted(FAMILIES) if FAMILIES[name].takes_clip_skip))
FLOW = OnlyIf("process", ("flow matching",))
MODEL_PATH = PathTo("model", hub=True)
PICTURES_PATH = PathTo("pictures", copied=True)

if TYPE_CHECKING:
    FamilyName = str
else:
    FamilyName = Literal["auto", *FAMILIES]

EncoderFiles = Annotated[list[Location], Field(min_length=1, max_length=3)]


class Model(Section):
    """The base model, and how it is loaded."""

    base: Annotated[Location, MODEL_PATH]
    """The model to start from: a Hub id, a diffusers folder, or a single .safetensors or .gguf file."""
    family: FamilyName = "auto"
    """The base's model family, for a file whose contents do not tell. It overrides what the file's name suggests."""
    parts: Annotated[Location | None, MODEL_PATH] = None
    """For a single-file base, the Hub id or diffusers folder with the components that the file lacks. Default: they are
    searched for.
    """
    text_encoder: Annotated[Location | EncoderFiles | None, MODEL_PATH] = None
    """A text encoder's file to use in place of the base's, or a list of them in any order."""
    vae: Annotated[Location | None, MODEL_PATH] = None
    """A VAE to use in place of the base's: a Hub id, a diffusers folder or a single file."""
    prediction: Annotated[Literal["auto", "epsilon", "v_prediction"], UNET] = "auto"
    """The prediction type. `auto` detects it from the weights, or else takes it from the base's config."""
    zero_terminal_snr: Annotated[Literal["auto"] | bool, UNET] = "auto"
    """Whether the last timestep is pure noise (zero terminal SNR). `auto` detects it from the weights, or else takes it
    from the base's config.
    """
    clip_skip: Annotated[int, CLIP_SKIP] = Field(default=1, ge=1, le=32)
    """The CLIP layer whose output is used, counted from the end as in kohya_ss and A1111: 1 is the last."""
    caption_tokens: Annotated[int, UNET] = Field(default=225, ge=75, le=3000, multiple_of=75)
    """The maximum token length of a caption. CLIP reads it in as many chunks of 75 as the caption needs."""
    quantize: Literal["auto", "none", "fp8", "int8", "w8a8", "nf4"] = "auto"
    """Quantizes the frozen denoiser under an adapter, to save VRAM. `w8a8` is `int8` that also multiplies in int8,
    which is faster. `auto` quantizes only if the GPU is too small otherwise and it pays off.
    """
    training_adapter: Annotated[Location, PathTo("lora", hub=True, keywords=("auto", "none")), FLOW] = "auto"
    """A frozen LoRA file that is applied in training only, or `none`. `auto` is the de-distillation adapter known for a
    distilled (turbo) base.
    """

    @property
    def text_encoder_files(self) -> list[str]:
        """The locations in `text_encoder`, always as a list."""
        return [self.text_encoder] if isinstance(self.text_encoder, str) else self.text_encoder or []


class Data(Section):
    """One source of training pictures, with its captions and augmentations."""

    path: Annotated[Location, PathTo("pictures", hub=True, copied=True)]
    """A folder of pictures, a .zip, a .parquet file, a Hub data set, or an upload: `dataset:ID[/FOLDER]`."""
    subfolders: bool = True
    """Read the folder's subfolders too."""
    subset: Name | None = None
    """The configuration (subset) to read of a Hub data set. Default: the data set's own. The split is `train`."""
    image_column: Name | None = None
    """The column of a Hub data set or parquet file that holds the pictures. Default: the only one that does."""
    caption_column: Name | None = None
    """The column that holds the captions, in such a data set or in metadata.jsonl or metadata.csv. Default: `text`,
    `caption` or `prompt`.
    """
    prompt: Prompt | None = None
    """The caption for pictures that have none of their own (the instance prompt), such as `a photo of sks dog`."""
    caption_extension: Suffix | None = None
    """The suffix of the caption files, such as `.tags`. Default: `.txt`, or else `.caption`."""
    own_captions: bool = True
    """Read the pictures' own captions. If false, every picture gets `prompt`."""
    trigger: Prompt | None = None
    """The trigger word. It replaces `[trigger]`, and is put first in each caption that lacks it. Tag shuffling and tag
    dropout leave its tag alone.
    """
    shuffle_tags: bool = False
    """Shuffle the comma-separated tags of each caption."""
    keep_tags: int = Field(default=0, ge=0, le=1000)
    """How many leading tags are neither shuffled nor dropped. A `trigger` that was put first counts as one."""
    tag_dropout: Probability = 0
    """The probability that each of the other tags is left out."""
    caption_dropout: Probability = 0
    """The probability that a picture is trained with the empty caption."""
    repeats: Literal["auto"] | Annotated[int, Field(ge=1, le=10_000)] = "auto"
    """How often each picture is seen in one epoch. `auto` is N in a kohya folder such as `10_sks dog`, else 1. An epoch
    may have up to 100,000,000 views.
    """
    resolution: Sides | None = None
    """This source's resolution, in place of `train.resolution`."""
    upscale: bool = False
    """Upscale pictures that are smaller than their bucket. Otherwise each is trained at no more than its own size."""
    flip: bool = False
    """Flip each picture horizontally half of the time."""
    crop: Literal["center", "random"] = "center"
    """Where a picture is cropped if its aspect ratio is not that of its bucket."""
    background: Colour = "white"
    """The colour behind transparent pixels: a name, or `#rrggbb`."""
    mask: Literal["files", "alpha", "none"] = "files"
    """The mask for masked loss: the picture's mask file if it has one, its alpha channel, or none."""
    mask_path: Annotated[Location | None, PICTURES_PATH] = None
    """A folder of mask files, named as their pictures are. Default: `NAME-masklabel.png` beside each picture."""

    @property
    def varies_tags(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0


CLASS_PICTURES = OnlyIf("prior.kind", ("pictures",))


class Prior(Section):
    """Prior preservation, which keeps the subject from taking over its class."""

    kind: Literal["pictures", "output"] = "pictures"
    """With `pictures`, class (regularization) pictures train beside the subject's, as in DreamBooth. With `output`,
    each batch runs again with `prompt` in place of the trigger, and must then predict what the base does.
    """
    prompt: Prompt | None = None
    """The class prompt, such as `a photo of a dog`, to generate class pictures and for those that have no caption. With
    `output`, it is the class alone, such as `dog`.
    """
    path: Annotated[Location | None, PICTURES_PATH, CLASS_PICTURES] = None
    """Your own class (regularization) pictures: a folder, a .zip or `dataset:ID`. Each subject is paired with those of
    its class. Nothing is written there.
    """
    images: Annotated[int, CLASS_PICTURES] = computed_default(ge=1, le=200_000)
    """The number of class pictures. The base generates those that `path` lacks. Default: 200 with a `prompt`."""
    weight: float = Field(default=1.0, gt=0, le=100)
    """The weight of the prior preservation loss, relative to the subject's."""


ADAPTER = OnlyIf("method.kind", ("lora", "dora", "loha", "lokr"))
LORA = OnlyIf("method.kind", ("lora",))


class Method(Section):
    """What is trained: an adapter, or the whole model."""

    kind: Literal["lora", "dora", "loha", "lokr", "full"] = "lora"
    """The kind of adapter to train, or `full` to fine-tune all of the model's weights."""
    rank: Annotated[Rank, ADAPTER] = 16
    """The adapter's rank, which kohya_ss calls the network dim."""
    alpha: Annotated[Alpha, ADAPTER] = computed_default()
    """The adapter's output is scaled by alpha / rank. Default: the rank, or 4 with `rank_stabilized`."""
    rank_stabilized: Annotated[bool, ADAPTER] = False
    """Scale the output by alpha / √rank instead (rsLoRA), so that one alpha and learning rate suit every rank."""
    dropout: Annotated[float, LORA] = Field(default=0, ge=0, lt=1)
    """The probability that each of a layer's ranks is left out of a step (rank dropout). The others are scaled up."""
    module_dropout: Annotated[float, LORA] = Field(default=0, ge=0, lt=1)
    """The probability that a layer's whole LoRA is left out of a step."""
    targets: Annotated[Pattern, ADAPTER] = "all-linear"
    """The layers to adapt: `attention`, `all-linear` (attention and feed-forward), or a regular expression that is
    searched for in each layer's name.
    """
    conv_rank: Annotated[Rank | None, ADAPTER, UNET] = None
    """Also adapt the UNet's convolution blocks (LoCon), with this rank for their 3x3 layers."""
    conv_alpha: Annotated[Alpha | None, ADAPTER, UNET] = None
    """The alpha of the 3x3 convolution layers. Default: `conv_rank`, or `alpha` with `rank_stabilized`."""
    factor: Annotated[int | None, OnlyIf("method.kind", ("lokr",))] = Field(default=None, ge=1, le=1024)
    """LoKr's factor, the largest side of the small Kronecker matrix. A lower one gives a larger adapter. Default: the
    most even split.
    """
    text_encoder: bool = False
    """Train the CLIP text encoders too."""
    start_from: Annotated[Location | None, PathTo("lora", copied=True), LORA] = None
    """A LoRA file, or a peft folder, to continue training from. Its layers keep their own ranks and alphas."""

    @property
    def is_full(self) -> bool:
        """Whether the model's own weights train, with no adapter."""
        return self.kind == "full"


def _optimizers(*names: str) -> OnlyIf:
    return OnlyIf("train.optimizer", names)


Beta = Annotated[float, Field(ge=0, lt=1)]
ADAM_LIKE = ("adamw", "adamw8bit", "adamw-schedule-free", "prodigy")
PRODIGY, ADAFACTOR = _optimizers("prodigy"), _optimizers("adafactor")


class OptimizerArgs(Section):
    """The optimizer's arguments, under its library's names. One that is not given has the library's default."""

    betas: Annotated[list[Beta] | None, _optimizers(*ADAM_LIKE, "lion")] = Field(
        default=None, min_length=2, max_length=2
    )
    """The decay rates of the optimizer's two running averages."""
    eps: Annotated[float | None, _optimizers(*ADAM_LIKE)] = Field(default=None, gt=0, le=1)
    """The epsilon that is added to the denominator, for numerical stability."""
    momentum: Annotated[Beta | None, _optimizers("sgd")] = None
    """SGD's momentum. Default: none."""
    d_coef: Annotated[float | None, PRODIGY] = Field(default=None, gt=0, le=100)
    """Multiplies the step size that Prodigy finds."""
    d0: Annotated[float | None, PRODIGY] = Field(default=None, gt=0, le=1)
    """Prodigy's initial step size."""
    growth_rate: Annotated[float | None, PRODIGY] = Field(default=None, gt=1)
    """The largest factor by which Prodigy's step size can grow in one step."""
    beta3: Annotated[Beta | None, PRODIGY] = None
    """The decay rate of Prodigy's estimate of the step size."""
    decouple: Annotated[bool | None, PRODIGY] = None
    """Use decoupled weight decay, as AdamW does."""
    use_bias_correction: Annotated[bool | None, PRODIGY] = None
    """Use Adam's bias correction."""
    safeguard_warmup: Annotated[bool | None, PRODIGY] = None
    """Keep a learning rate warm-up from inflating Prodigy's step size."""
    slice_p: Annotated[int | None, PRODIGY] = Field(default=None, ge=1, le=1000)
    """Estimate the step size from every n-th weight only, which saves VRAM."""
    scale_parameter: Annotated[bool | None, ADAFACTOR] = None
    """Scale the learning rate by each tensor's root mean square. Default: false. `relative_step` is always false."""
    clip_threshold: Annotated[float | None, ADAFACTOR] = Field(default=None, gt=0)
    """Each update is clipped to this root mean square."""
    decay_rate: Annotated[float | None, ADAFACTOR] = Field(default=None, ge=-1, lt=0)
    """The exponent of the step number that sets the decay of Adafactor's running average."""
    beta1: Annotated[Beta | None, ADAFACTOR] = None
    """Adafactor's momentum. Default: none."""


TEXT_ENCODER = OnlyIf("method.text_encoder", (True,))
HUBER = OnlyIf("train.loss", ("huber",))
DECAYS = OnlyIf("train.schedule", ("linear", "cosine", "cosine_with_restarts", "polynomial"))
LOGIT_NORMAL = OnlyIf("train.timesteps", ("logit-normal",))


class Train(Section):
    """The length of training, the optimizer, the loss and the checkpoints."""

    steps: Steps | None = None
    """The number of optimizer steps. Default: enough to see each picture of a small data set 100 times, and a large one
    once.
    """
    epochs: int | None = Field(default=None, ge=1, le=1_000_000)
    """The number of passes over the data, in place of `steps`."""
    batch_size: int = computed_default(ge=1, le=4096)
    """The effective batch size: the pictures in one step, over all devices and with gradient accumulation, not counting
    class pictures. Default: 1 to 4, by family and data.
    """
    resolution: Sides = computed_default()
    """The training resolution, as the side of a square, or a list of them. Other aspect ratios get about the same area.
    Default: the base's own.
    """
    buckets: bool = True
    """Use aspect ratio bucketing, to train each picture near its own shape. If false, all are cropped to squares."""
    caption_variants: int = Field(default=16, ge=1, le=10_000)
    """How many versions of each caption `shuffle_tags`, `tag_dropout` and wildcards make. Each is cached."""
    optimizer: Literal["adamw", "adamw8bit", "adamw-schedule-free", "adafactor", "prodigy", "lion", "sgd"] = "adamw"
    """The optimizer. `adafactor` and `prodigy` do not work with ZeRO or FSDP. `adamw-schedule-free` averages the
    weights in place of a schedule.
    """
    optimizer_args: OptimizerArgs | None = None
    weights: Literal["auto", "fp32", "bf16"] = "auto"
    """The format of the weights that train. `bf16` (full bf16) halves them, their gradients and the optimizer's state,
    and uses stochastic rounding. `auto` is `bf16` only where a full fine-tune in `fp32` would need offloading.
    """
    learning_rate: float = computed_default(gt=0, le=100)
    """The denoiser's peak learning rate. Default: by optimizer and method."""
    text_encoder_learning_rate: Annotated[LearningRate | list[LearningRate], TEXT_ENCODER] = computed_default()
    """The text encoders' learning rate, or a list with one for each; 0 leaves one frozen. Default: `learning_rate`."""
    lora_plus_ratio: Annotated[float, OnlyIf("method.kind", ("lora", "dora"))] = Field(default=1, gt=0, le=1024)
    """LoRA+: the up matrices' learning rate, as a multiple of the others'. Its authors suggest 16, and 1 is off."""
    schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"] = "constant"
    """The learning rate scheduler, which acts after the warm-up. All but `constant` fall to `schedule_floor`."""
    schedule_floor: Annotated[float, DECAYS] = Field(default=0, ge=0, lt=1)
    """The fraction of the peak learning rate that the schedule reaches after the last step (the minimum LR ratio)."""
    cycles: Annotated[int, OnlyIf("train.schedule", ("cosine_with_restarts",))] = Field(default=2, ge=1, le=1_000_000)
    """How many times the learning rate falls from its peak."""
    power: Annotated[float, OnlyIf("train.schedule", ("polynomial",))] = Field(default=2.0, gt=0, le=100)
    """The learning rate is scaled by the fraction of the steps that is left, raised to this power."""
    warmup_steps: int = Field(default=0, ge=0, le=10_000_000)
    """The number of warm-up steps, over which the learning rate rises to its peak."""
    weight_decay: float = Field(default=0.01, ge=0, le=1)
    """The optimizer's weight decay."""
    loss: Literal["mse", "huber"] = "mse"
    """The loss: mean squared error, or pseudo-Huber as in sd-scripts, which grows linearly beyond `huber_c`."""
    huber_c: Annotated[float, HUBER] = Field(default=0.1, gt=0, le=100)
    """The error at which the Huber loss turns from quadratic to linear."""
    huber_schedule: Annotated[Literal["snr", "constant"], HUBER] = "snr"
    """With `snr`, that threshold is `huber_c` at pure noise, and moves to 1 at the clean picture."""
    ema_decay: float = Field(default=0, ge=0, lt=1)
    """The decay of an exponential moving average (EMA) of the weights, which previews, validation and the export then
    use; 0.99 is usual, and 0 is off.
    """
    min_snr_gamma: Annotated[float, UNET] = Field(default=0, ge=0, le=100)
    """The gamma of Min-SNR loss weighting; 5 is usual, and 0 is off."""
    timesteps: Annotated[Literal["logit-normal", "uniform", "mode"], FLOW] = "logit-normal"
    """The distribution for timestep sampling, before `shift` is applied."""
    logit_mean: Annotated[float, FLOW, LOGIT_NORMAL] = Field(default=0, ge=-10, le=10)
    """The mean of the logit-normal distribution. Above 0 favours noisy timesteps."""
    logit_deviation: Annotated[float, FLOW, LOGIT_NORMAL] = Field(default=1, gt=0, le=10)
    """The standard deviation of the logit-normal distribution. Above 1 favours both ends."""
    mode_scale: Annotated[float, FLOW, OnlyIf("train.timesteps", ("mode",))] = Field(default=1.29, ge=-1, le=1.75)
    """The scale of the mode distribution. Above 0 favours the middle timesteps."""
    shift: Annotated[Literal["auto"] | Annotated[float, Field(gt=0, le=100)], FLOW] = "auto"
    """The timestep shift (flow shift), which multiplies the odds of noise. `auto` is what the base's pipeline uses for
    each picture's size.
    """
    min_timestep: int = Field(default=0, ge=0, lt=1000)
    """The lowest timestep that is trained, from 0 for the clean picture to 1,000 for pure noise."""
    max_timestep: int = Field(default=1000, gt=0, le=1000)
    """Only timesteps below this one are trained. Within the range, their distribution keeps its shape."""
    stratified_timesteps: bool = False
    """Spread the timesteps of consecutive pictures and steps evenly over their distribution, not independently."""
    multires_noise_levels: int = Field(default=0, ge=0, le=32)
    """The most levels of ever coarser noise that are added (multi-resolution or pyramid noise); 6 is usual, 0 off."""
    multires_noise_discount: float = Field(default=0.3, gt=0, le=1)
    """The strength of each level of multi-resolution noise, relative to the one before."""
    noise_offset: float = Field(default=0, ge=0, le=1)
    """The strength of offset noise, which is constant across each latent channel; 0 is off."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """The norm for gradient clipping; 0 turns clipping off."""
    checkpoint_every: Annotated[Steps, MutableOnResume()] = 200
    """The number of steps between checkpoints. The last step always gets one."""
    checkpoint_minutes: Annotated[float, MutableOnResume()] = Field(default=10, ge=0, le=100_000)
    """Also save a checkpoint after this many minutes, so that a crash loses no more. It is kept only until the next; 0
    is off.
    """
    keep_checkpoints: Annotated[int, MutableOnResume()] = Field(default=3, ge=1, le=10_000)
    """How many of the newest checkpoints are kept. The recommended one and those of earlier finishes stay too."""

    @field_validator("epochs")
    @classmethod
    def _one_length(cls, epochs: int | None, earlier: ValidationInfo) -> int | None:
        if epochs is not None and earlier.data.get("steps") is not None:
            raise ValueError("is set together with train.steps; give one of the two, not both")
        return epochs


class Validation(Section):
    """The validation loss, measured on pictures that are held out."""

    split: float = Field(default=0.1, gt=0, le=0.9)
    """The fraction of the pictures that is held out for the validation loss. At least one picture is."""
    every: Annotated[Steps, MutableOnResume()] = 100
    """The number of steps between measurements of the validation loss. The first and the last step get one too."""


Goal = Literal["subject", "style", "likeness"]
SHEET_PROMPTS = 2
"""How many of the prompts are drawn at `samples.strengths`."""


class Samples(Section):
    """The preview pictures that are generated during training."""

    prompts: list[Prompt] = computed_default(max_length=64)
    """The prompts of the previews (sample images); `[]` turns them off. Default: the first picture's caption."""
    every: Steps = computed_default()
    """The number of steps between previews. The first and the last step get them too. Default: so that previews take at
    most a tenth of the job's time.
    """
    steps: int = computed_default(ge=1, le=500)
    """The number of denoising steps for a preview. Default: the base's own, or fewer to keep previews to a tenth of the
    job's time.
    """
    guidance: float = computed_default(ge=0, le=50)
    """The guidance (CFG) scale, as the base's pipeline counts it. Default: the base's own."""
    negative_prompt: Prompt | None = None
    """The negative prompt of the previews. Default: empty."""
    size: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    """The side of a square preview, or its width and height. Default: the training resolution, or less to keep previews
    to a tenth of the job's time.
    """
    scorer: Annotated[Location, PathTo("scorer", hub=True, keywords=("none",))] = "facebook/dinov2-small"
    """The DINOv2 model that scores the previews' likeness and bleed: a Hub id, a folder, or `none`."""
    prompt_scorer: Annotated[Location, PathTo("scorer", hub=True, keywords=("none",))] = computed_default()
    """The SigLIP or CLIP model that scores prompt following: a Hub id, a folder, or `none`. Default:
    `google/siglip-base-patch16-224`, or `none` if `scorer` is.
    """
    class_prompts: list[Prompt] = computed_default(max_length=64)
    """Prompts for the class, without the trigger, whose previews measure bleed; `[]` turns them off. Default: for a
    subject, the first two prompts that hold the trigger, with `dog` for `sks dog`.
    """
    goal: Goal = "subject"
    """What a checkpoint is recommended by. `subject` weighs likeness against copies, prompt following and bleed.
    `style` takes the latest that follows prompts and copies nothing. `likeness` goes by DINOv2 alone.
    """
    seeds: int = Field(default=1, ge=1, le=32)
    """The most seeds on which a round draws each prompt, for steadier scores. A step gets no more once it is clearly
    worse than the recommended one. Only the first seed's pictures are kept.
    """
    patience: int = Field(default=0, ge=0, le=1000)
    """Early stopping: end the run once this many rounds of previews in a row are worse than the recommended one, and
    deliver that. 0 is off.
    """
    strengths: list[Annotated[float, Field(ge=-2, le=2)]] = Field(default=[0.5, 0.75, 1.25], max_length=8)
    """The other strengths at which the recommended checkpoint draws the first two prompts when the run ends; `[]` turns
    that off.
    """

    @property
    def has_scorer(self) -> bool:
        return self.scorer != "none" or self.prompt_scorer not in (None, "none")


class Output(Section):
    """The exported model, and where results are sent."""

    dtype: Literal["auto", Precision] = "auto"
    """The precision of the exported weights. `auto` is fp16, or fp32 if fp16 would round away what was learned."""
    single_file: Annotated[bool, OnlyIf("method.kind", ("full",))] = True
    """Also export the model as one .safetensors file, for ComfyUI and A1111. A flow family's is its denoiser alone."""
    captions: bool = False
    """Put the captions' tags in the file's metadata and its model card. Otherwise only the trigger word is there."""
    push_to: HubId | None = None
    """A Hub repository, as `owner/name`, to upload the verified model and its model card to. Needs `HF_TOKEN`."""
    public: bool = False
    """Allow the `push_to` repository to be public. Otherwise it is made private, and a public one is refused."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default=[], max_length=2)
    """The experiment trackers that also get the metrics and the previews."""

    @property
    def precision(self) -> Precision:
        """The precision that an export tries first."""
        return "fp16" if self.dtype == "auto" else self.dtype


class Hardware(Section):
    """How the job uses its GPUs. These options trade speed against VRAM, and may change when a run is resumed."""

    devices: int = Field(default=1, ge=1, le=64)
    """The number of GPUs (devices) on each machine."""
    machines: int = Field(default=1, ge=1, le=1024)
    """The number of machines (nodes). More than one needs as many workers, or `tinct train` on each."""
    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp"] = "auto"
    """The multi-GPU strategy: DDP, DeepSpeed ZeRO or FSDP. `auto` is the fastest that fits in VRAM, which is `ddp`
    where that fits, and no wrapper on one device.
    """
    offload: Literal["auto"] | bool = "auto"
    """Offload the optimizer's state to host RAM, to save VRAM. It needs a ZeRO strategy. `auto` does so where that is
    fastest.
    """
    offload_base: Annotated[Literal["auto"] | bool, ADAPTER] = "auto"
    """Offload the frozen denoiser's blocks to host RAM (block swapping), to save VRAM. Each layer is copied to the GPU
    when it is used. `auto` offloads as few as it must.
    """
    precision: Literal["auto", Precision] = "auto"
    """The mixed precision of the arithmetic. `auto` is bf16 where it is fast, else fp16 on a GPU and fp32 on a CPU."""
    micro_batch: Literal["auto"] | Annotated[int, Field(ge=1, le=8192)] = "auto"
    """The pictures in one forward pass on one device. Gradient accumulation makes up the rest of the batch, so a
    smaller one saves VRAM.
    """
    gradient_checkpointing: Literal["auto"] | bool = "auto"
    """Use gradient checkpointing, which saves VRAM by recomputing activations. `auto` uses it for as few blocks as it
    must.
    """
    fused_backward: Annotated[Literal["auto"] | bool, OnlyIf("method.kind", ("full",))] = "auto"
    """Fuse the optimizer's step into the backward pass, on one device, so that gradients take no VRAM. With gradient
    clipping or fp16, each step then runs twice. `auto` does so where that is fastest.
    """
    compile: Literal["auto"] | bool = "auto"
    """Compile the model's blocks with torch.compile. `auto` does so on a GPU, if the run is long enough. `false` also
    turns CUDA graphs off.
    """

    @property
    def world_size(self) -> int:
        return self.devices * self.machines

    @property
    def layouts(self) -> list[tuple[str, bool]]:
        """The pairs of a strategy and its `offload` that these options allow, simplest first."""
        automatic = ["ddp", "zero2", "fsdp", "zero3"] if self.world_size > 1 else ["single", "zero2"]
        return [
            (strategy, offload)
            for offload in ((False, True) if self.offload == "auto" else (self.offload,))
            for strategy in (automatic if self.strategy == "auto" else [self.strategy])
            if strategy.startswith("zero") or not offload
        ]


class Job(Section):
    """A training job, with one field for each table of the job file."""

    name: Annotated[str, AfterValidator(single_line), MutableOnResume()] = Field(default="model", min_length=1)
    """The name of the job and of the exported file."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The random seed, which decides the order of the pictures, the noise, and an adapter's initial weights."""
    model: Model
    data: list[Data] = Field(min_length=1, max_length=1000)
    prior: Prior | None = None
    method: Method = Field(default_factory=Method)
    train: Train = Field(default_factory=Train)
    validation: Validation | None = None
    samples: Annotated[Samples, MutableOnResume()] = Field(default_factory=Samples)
    output: Annotated[Output, MutableOnResume()] = Field(default_factory=Output)
    hardware: Annotated[Hardware, MutableOnResume()] = Field(default_factory=Hardware)

    @property
    def side(self) -> int:
        """The largest training resolution, which is also the size of class pictures."""
        return max(sides(self.train.resolution))

    @property
    def preview_size(self) -> tuple[int, int]:
        """The width and the height of a preview."""
        size = self.samples.size or self.side
        return (size[0], size[1]) if isinstance(size, list) else (size, size)

    @property
    def has_class_pictures(self) -> bool:
        return self.prior is not None and self.prior.kind == "pictures"

    @property
    def preserves_output(self) -> bool:
        """Whether each batch runs a second time, with the class in place of the trigger."""
        return self.prior is not None and self.prior.kind == "output"

    @property
    def examples_per_step(self) -> int:
        """The batch size with class pictures, of which prior preservation adds one for each picture."""
        return self.train.batch_size * (2 if self.has_class_pictures else 1)

    @field_validator("name")
    @classmethod
    def _usable_as_file_name(cls, name: str) -> str:
        if "/" in name or "\\" in name or name.startswith(".") or not name.strip():
            raise ValueError("becomes a file name, so it cannot be blank, start with a dot or hold a slash")
        if len(name.encode()) > 200:
            raise ValueError("becomes a file name, so it must be at most 200 bytes long")
        return name
