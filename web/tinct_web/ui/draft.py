"""What the new-job form holds, as text by name, and the job that it stands for."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tinct_core.access import Access
from tinct_core.catalog import FAMILIES
from tinct_core.errors import Problem, Refusal, refuse_if_any
from tinct_core.family_entry import FamilyEntry
from tinct_core.flat import OPTIONS, flattened, with_options
from tinct_core.job import Job, Model
from tinct_core.jobfile import job_fields, parse_job
from tinct_core.models import inspect_base
from tinct_core.options import parsed
from tinct_core.presets import PRESETS, Decisions, preset_fields
from tinct_core.sweeps import Sweep
from tinct_web.ui.fields import as_text, from_text

DATA, BASE = "data[0].path", "model.base"
NO_PRESET = "none"
FURTHER_DATA = "further data"
"""The `[[data]]` tables after the first, as JSON. They are edited in the job file."""
DECISIONS = {DATA: "data", BASE: "base", "subject": "subject", "preset": "preset", "train.steps": "steps"}
BLANK = dict.fromkeys([*OPTIONS, "subject", FURTHER_DATA, "setting", "values"], "") | {"preset": "object"}
MISSING = {
    DATA: "drop your pictures above, or pick a data set",
    BASE: "pick the model to start from",
    "subject": "give it a name, such as sks dog",
}


@dataclass(frozen=True)
class Draft:
    texts: Mapping[str, str]

    @classmethod
    def of(cls, job: Job) -> "Draft":
        fields = job_fields(job)
        first, *further = fields["data"]
        given = {name: as_text(OPTIONS[name], value) for name, value in flattened(fields | {"data": [first]}).items()}
        # A table that is there changes the job even if it is empty, so one of its defaults is spelled out.
        for name in ("validation.split", "prior.weight"):
            if fields.get(name.partition(".")[0]) == {}:
                given[name] = as_text(OPTIONS[name], OPTIONS[name].schema["default"])
        return cls(BLANK | given | {"preset": NO_PRESET, FURTHER_DATA: json.dumps(further) if further else ""})

    @property
    def typed(self) -> dict[str, Any]:
        return {name: from_text(option, text) for name, option in OPTIONS.items() if (text := self.texts[name])}

    @property
    def missing(self) -> list[Problem]:
        needed = [DATA, BASE, *["subject"] * (self.texts["preset"] != NO_PRESET)]
        return [Problem(name, MISSING[name]) for name in needed if not self.texts[name]]

    def family(self, access: Access) -> FamilyEntry | None:
        """For a form that is not yet a whole job."""
        base = self.texts[BASE]
        known = next((each for each in FAMILIES.values() if each.known_base(base)), None)
        if base and not known:
            with suppress(Refusal):
                access.check_model(BASE, (model := parsed(Model, {"base": base})).base)
                return inspect_base(model)[0].entry
        return known

    def facts(self, family: FamilyEntry | None) -> dict[str, Any]:
        """What decides which options apply."""
        preset = PRESETS.get(self.texts["preset"])
        return flattened({"method": preset.method} if preset else {}) | self.typed | (family.facts if family else {})

    def job(self, access: Access) -> Job:
        """What was typed outranks the preset."""
        refuse_if_any(self.missing)
        fields = with_options(self._preset(access), self.typed)
        if self.typed.get("method.kind") == "full" and "method.rank" not in self.typed:
            fields["method"].pop("rank", None)
        with suppress(ValueError):
            fields["data"] += json.loads(self.texts[FURTHER_DATA])
        return parse_job(fields)

    def _preset(self, access: Access) -> dict[str, Any]:
        if self.texts["preset"] == NO_PRESET:
            return {}
        try:
            given = {**self.texts, "train.steps": self.typed.get("train.steps")}
            decisions = parsed(Decisions, {key: given[name] for name, key in DECISIONS.items()})
        except Refusal as refusal:
            names = {key: name for name, key in DECISIONS.items()}
            raise Refusal(*(Problem(names[key], cause) for key, cause in refusal.problems)) from None
        return preset_fields(decisions, access)

    def jobs(self, job: Job) -> list[Job]:
        """One, or those of a sweep."""
        setting, lines = self.texts["setting"], self.texts["values"].splitlines()
        if not (setting or lines):
            return [job]
        if setting not in OPTIONS:
            raise Refusal.of("setting", "pick the setting to vary, or empty the values")
        if not lines:
            raise Refusal.of("values", "give the values to try, one on each line")
        values = [from_text(OPTIONS[setting], line.strip()) for line in lines if line.strip()]
        return parsed(Sweep, {"job": job, "setting": setting, "values": values}).jobs()
