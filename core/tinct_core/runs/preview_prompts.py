"""Derives the prompts that scoring needs from a job's own: without the trigger, and for the class."""

import re
from collections.abc import Sequence

from tinct_core.config.job import Job
from tinct_core.data.caption_syntax import plain_caption
from tinct_core.data.captions import FILLER, mentions, with_class
from tinct_core.data.records import Picture

CLASS_PROMPTS = 2
RIVAL_CAPTIONS = 8


def without_trigger(prompt: str, job: Job) -> str:
    """Returns the prompt with the class in place of each trigger: `dog` for `sks dog`, and nothing for `sks`.

    Under output preservation, the job itself names the class.
    """
    for trigger in _triggers(job):
        stated = job.prior.prompt if job.prior and job.preserves_output else None
        if mentions(prompt, trigger):
            prompt = with_class(prompt, trigger, stated or trigger.partition(" ")[2])
    return " ".join(prompt.split()).replace(" ,", ",").strip(", ")


def default_class_prompts(job: Job) -> list[str]:
    """Returns the first prompts that hold a trigger, without it, or else the prompt of the class pictures."""
    if job.samples.goal != "subject" or job.samples.scorer == "none" or not job.samples.prompts:
        return []
    triggered = (prompt for prompt in job.samples.prompts if any(mentions(prompt, each) for each in _triggers(job)))
    without = dict.fromkeys(without_trigger(prompt, job) for prompt in triggered)
    prompts = [prompt for prompt in without if _words(prompt) - FILLER]  # `a photo of` names no class.
    return prompts[:CLASS_PROMPTS] or ([job.prior.prompt] if job.prior and job.prior.prompt else [])


def texts_to_tell_apart(job: Job, pictures: Sequence[Picture]) -> list[str]:
    """Returns the texts among which the prompt scorer must pick a preview's own. The trigger means nothing to it.

    Besides the prompts, these are the class and some training captions, which fit a preview that ignores its prompt.
    """
    captions = list(dict.fromkeys(picture.caption for picture in pictures))[:RIVAL_CAPTIONS]
    texts = (*job.samples.prompts, *_triggers(job), *map(plain_caption, captions))
    return [text for text in dict.fromkeys(without_trigger(text, job) for text in texts) if _words(text) - FILLER]


def prompts_to_follow(job: Job, pictures: Sequence[Picture]) -> dict[int, str]:
    """Returns the text in `texts_to_tell_apart` for each preview that can show whether prompts are followed.

    A training caption, or a prompt that names only the subject, is left out, since a model that ignores its prompt
    satisfies it too. So is a prompt that has no other text to be told from.
    """
    captions, texts = {picture.caption for picture in pictures}, texts_to_tell_apart(job, pictures)
    subject = FILLER.union(*map(_words, _triggers(job)))
    return {
        index: without_trigger(prompt, job)
        for index, prompt in enumerate(job.samples.prompts)
        if _words(prompt) - subject and prompt not in captions and len(texts) > 1
    }


def _triggers(job: Job) -> list[str]:
    return list(dict.fromkeys(filter(None, (source.trigger.strip(", ") for source in job.data if source.trigger))))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
