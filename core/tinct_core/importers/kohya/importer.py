"""The importer for sd-scripts' commands, config files and data set files, and for the JSON files of kohya_ss."""

import re
from collections.abc import Mapping

from tinct_core.importers.common.builder import JobBuilder
from tinct_core.importers.common.group import SettingGroup
from tinct_core.importers.common.importer import Command, Importer, TextKind, importer_of
from tinct_core.importers.common.rules import Rule
from tinct_core.importers.common.sources import parse
from tinct_core.importers.common.training import finish_conversion, start_conversion
from tinct_core.importers.kohya import gui
from tinct_core.importers.kohya.config_file import follow_config, read_config
from tinct_core.importers.kohya.memory import convert_memory_savings
from tinct_core.importers.kohya.rules import LIST_OPTIONS, RULES
from tinct_core.importers.kohya.scripts import SCRIPTS
from tinct_core.importers.kohya.training import convert_training
from tinct_core.system.errors import Refusal

# The pattern that each kind of file matches: the GUI's JSON, a data set TOML, a config TOML. The first match is taken.
PATTERNS = {
    TextKind.SETTINGS: r"\A\s*\{",
    TextKind.DATASET: r"^[ \t]*(\[\[ *datasets|\[general\]|datasets *=)",
    TextKind.POSSIBLE_SETTINGS: r"^[ \t]*[\w\"'-]+[ \t]*=",
}
DATASET_OPTIONS = ("data[", "prior.", "train.batch_size", "train.resolution", "train.buckets", "validation.split")
"""How the names of the options that a data set file decides begin."""


class KohyaImporter(Importer):
    """Reads each kind of file as the command that it stands for, and converts that command."""

    order = 10
    scripts = SCRIPTS
    rules = RULES
    list_options = LIST_OPTIONS
    file_kinds = ("a kohya_ss JSON file", "an sd-scripts TOML file")

    def recognize(self, text: str) -> TextKind | None:
        return next((kind for kind, pattern in PATTERNS.items() if re.search(pattern, text, re.MULTILINE)), None)

    def convert_file(self, builder: JobBuilder, name: str, kind: TextKind) -> str:
        launcher, settings = SettingGroup(builder), SettingGroup(builder)
        if kind is TextKind.DATASET:
            self.convert_command(Command("train_network", launcher, settings))
            _keep_only_data(builder)
            return "train_network"
        is_gui = kind is TextKind.SETTINGS
        values = parse(name, builder.sources.unread.pop(name), "JSON" if is_gui else "TOML")
        script = gui.read_gui(values, launcher, settings) if is_gui else read_config(values, settings)
        if isinstance(values.get("data"), list) and "model" in values:
            raise Refusal.of(name, "is a job for Tinct already; give it to `tinct check`")
        if not settings.given.keys() & RULES.keys():
            raise Refusal.of(name, "holds no settings of kohya_ss or sd-scripts")
        importer_of(script)  # Refuses the scripts of the families that Tinct lacks.
        self.convert_command(Command(script, launcher, settings), RULES | gui.GUI_RULES if is_gui else RULES)
        return script

    def convert_command(self, command: Command, rules: Mapping[str, Rule] = RULES) -> None:
        script, unread = SCRIPTS[command.script], command.settings.job.sources.unread
        follow_config(command.settings)
        processes = start_conversion(command, script)
        name = next((name for name, text in unread.items() if self.recognize(text) is TextKind.DATASET), None)
        dataset = parse(name, unread.pop(name), "TOML") if name else None
        convert_training(command.settings, script, processes, dataset)
        finish_conversion(command, script, rules)
        convert_memory_savings(command.settings, processes)


def _keep_only_data(builder: JobBuilder) -> None:
    """Removes the options that came from the script's defaults, since a data set file alone names no script."""
    builder.options = {name: value for name, value in builder.options.items() if name.startswith(DATASET_OPTIONS)}
    note = "[method] and [train]: Tinct's defaults apply, unless you import the run's config with this file."
    builder.to_do.append(note)


IMPORTER = KohyaImporter()
