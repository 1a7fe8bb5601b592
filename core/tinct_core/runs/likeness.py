"""The scores of one round of previews. A score is None if its scorer, or a prompt that it needs, is missing."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel, JsonValue

from tinct_core.config.job import Samples

COPY = 0.95
"""Without the copy test, a preview that is this similar to a training picture counts as a copy of it."""
MATCH = 0.75
"""A preview whose edges correlate this well with a picture's is a copy. docs/measurements.md has the figures."""
MARGIN = 0.01
"""A score must be higher by this much to count as better."""
SCORING_OPTIONS = {
    "prompts",
    "class_prompts",
    "negative_prompt",
    "steps",
    "guidance",
    "size",
    "scorer",
    "prompt_scorer",
}
"""The keys of `[samples]` that a step's scores depend on."""


class Likeness(BaseModel):
    """The scores of one step's previews."""

    step: int
    score: float | None = None
    """The likeness: the mean similarity of the previews to the training pictures."""
    copying: float | None = None
    """The highest similarity of any preview to any training picture."""
    match: float | None = None
    """The highest correlation of any preview's edges with any training picture's."""
    copies: float | None = None
    """The fraction of the previews that are copies, by their edges."""
    following: float | None = None
    """The mean probability that a preview fits its prompt better than the class, a caption or another prompt."""
    class_likeness: float | None = None
    """The likeness of the class prompts' previews, which lack the trigger."""
    bleed: float | None = None
    """How far `class_likeness` is above the base's."""
    seeds: int = 1
    """The number of seeds on which each prompt was drawn for these scores."""
    spread: float = 0
    """The standard deviation of the overall score from seed to seed, or 0 if that is not known."""

    @property
    def has_copies(self) -> bool:
        return (self.copying or 0) >= COPY if self.copies is None else self.copies > 0


class EarlierScores(BaseModel):
    """The scores from before the previews or the scorers were changed. They do not compare with later ones."""

    likeness: list[Likeness]
    recommended: int | None


def pooled(of_each_seed: Sequence[Likeness]) -> Likeness:
    """Combines one step's scores on several seeds into those of all its pictures."""
    scores = {}
    for field in Likeness.model_fields.keys() - {"step", "seeds", "spread"}:
        if values := [value for at in of_each_seed if (value := getattr(at, field)) is not None]:
            scores[field] = round(max(values) if field in ("copying", "match") else fmean(values), 4)
    return Likeness(step=of_each_seed[0].step, seeds=len(of_each_seed), **scores)


def scoring_options(samples: Samples) -> dict[str, JsonValue]:
    """Returns the options that scores depend on, less those that are off, since that only takes a score away."""
    if not (samples.prompts and samples.has_scorer):
        return {}
    options = samples.model_dump(mode="json", include=SCORING_OPTIONS)
    return {name: value for name, value in options.items() if value not in ([], "none")}
