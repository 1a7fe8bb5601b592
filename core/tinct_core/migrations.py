"""Runs that an earlier release stored go on as they began."""

from tinct_core.job import Job


def keep_old_meanings(job: Job, manifest_format: int) -> None:
    """Gives each option that the job leaves unset the value that held when the run was made."""
    if manifest_format < 2:
        for section, key, value in [(job.model, "caption_tokens", 75), *((each, "repeats", 1) for each in job.data)]:
            if key not in section.model_fields_set:
                setattr(section, key, value)
