"""The metrics of a round of previews: likeness with bleed, prompt following, and copies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from PIL import Image

from tinct_core.engine.inference.copies import CopyFinder, edge_map
from tinct_core.engine.inference.references import embedded_references
from tinct_core.engine.inference.scorers import ContrastiveScorer, Embedder, PromptScorer, Waiting
from tinct_core.engine.parallel.context import RankContext
from tinct_core.runs.likeness import MATCH
from tinct_core.runs.preview_prompts import prompts_to_follow, texts_to_tell_apart
from tinct_core.runs.run import Report, Run

Pictures = Sequence[Image.Image]


class Metric(ABC):
    """Measures some fields of `Likeness`. The metrics fail independently of each other."""

    title: ClassVar[str]
    error_field: ClassVar[str | None] = None
    """The field of the report that says why it failed."""

    @staticmethod
    @abstractmethod
    def applies_to(run: Run) -> bool: ...

    @abstractmethod
    def __init__(self, context: RankContext, waiting: Waiting) -> None:
        """Loads the metric's model, if it has one, and prepares what previews are compared with."""

    @abstractmethod
    def __call__(self, step: int, previews: Pictures, of_class: Pictures) -> dict[str, float]:
        """Scores the pictures of the prompts, and those of the class prompts, of which there may be none."""


class LikenessMetric(Metric):
    """The similarity to the training pictures, of the previews and of the class."""

    title, error_field = "likeness", "likeness_error"

    @staticmethod
    def applies_to(run: Run) -> bool:
        return run.job.samples.scorer != "none"

    def __init__(self, context: RankContext, waiting: Waiting) -> None:
        self._run, self._embed = context.run, Embedder(context.run.job.samples.scorer, waiting)
        self._references = torch.stack(list(embedded_references(context, self._embed, self._embed.fingerprint)))

    def __call__(self, step: int, previews: Pictures, of_class: Pictures) -> dict[str, float]:
        similarity = torch.stack([self._embed(picture) for picture in (*previews, *of_class)]) @ self._references.T
        own, others = similarity[: len(previews)], similarity[len(previews) :]
        scores = {"score": own.mean().item(), "copying": own.max().item()}
        if of_class:
            scores["class_likeness"] = now = others.mean().item()
            earlier = self._run.read(Report).likeness
            base = next((at.class_likeness for at in earlier if at.step == 0), None) if step else now
            scores |= {} if base is None else {"bleed": now - base}
        return scores


class FollowingMetric(Metric):
    """The probability that the scorer prefers a preview's own prompt to the text that fits it best otherwise.

    It compares texts for one picture. One text's logits for two pictures mostly tell which shows the subject better.
    """

    title, error_field = "prompt following", "following_error"

    @staticmethod
    def applies_to(run: Run) -> bool:
        return run.job.samples.prompt_scorer != "none" and bool(prompts_to_follow(run.job, run.manifest.pictures))

    def __init__(self, context: RankContext, waiting: Waiting) -> None:
        job, pictures = context.run.job, context.run.manifest.pictures
        texts, prompts = texts_to_tell_apart(job, pictures), prompts_to_follow(job, pictures)
        self._fit: PromptScorer = ContrastiveScorer(job.samples.prompt_scorer, texts, waiting)
        self._indices = list(prompts)
        self._is_own = torch.tensor([[text == prompt for text in texts] for prompt in prompts.values()])

    def __call__(self, step: int, previews: Pictures, of_class: Pictures) -> dict[str, float]:
        logits = torch.stack([self._fit(previews[index]) for index in self._indices])
        best_other = logits.masked_fill(self._is_own, -torch.inf).amax(1)
        return {"following": (logits[self._is_own] - best_other).sigmoid().mean().item()}


class CopiesMetric(Metric):
    """The previews that reproduce a training picture."""

    title = "copies"

    @staticmethod
    def applies_to(run: Run) -> bool:
        return run.job.samples.has_scorer and run.job.samples.goal != "likeness"

    def __init__(self, context: RankContext, waiting: Waiting) -> None:
        self._find = CopyFinder(embedded_references(context, edge_map, "edge map"))

    def __call__(self, step: int, previews: Pictures, of_class: Pictures) -> dict[str, float]:
        matches = torch.stack([self._find(preview).max() for preview in previews])
        return {"match": matches.max().item(), "copies": (matches >= MATCH).float().mean().item()}


METRICS: tuple[type[Metric], ...] = (LikenessMetric, FollowingMetric, CopiesMetric)
