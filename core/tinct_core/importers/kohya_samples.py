"""sd-scripts' sample prompts."""

from typing import Any

from tinct_core.errors import Refusal
from tinct_core.importers.draft import Carry, Draft, Rule
from tinct_core.importers.ledger import Fate, Scope, Setting, location, number, positive, text
from tinct_core.importers.sources import parse

MAX_PROMPTS = 64
LETTERS = {"s": "sample_steps", "l": "scale"}
SHARED_BY_ALL: dict[str, Rule] = {
    "sample_steps": Carry("samples.steps", positive),
    "scale": Carry("samples.guidance", number),
}


def carry_prompts(draft: Draft, scope: Scope) -> None:
    """The GUI's `sample_prompts` holds the prompts themselves, and is filed as `sample_text`."""
    key = "sample_text" if scope.find("sample_text") else "sample_prompts"
    path = scope.get("sample_prompts", location) or ""
    content = scope.get(key, text) if key == "sample_text" else path and draft.sources.follow(path)
    if content is None:
        scope.mark(key, Fate.LOST, "that file was not found; import it together with the settings")
    if not content or not (prompts := _prompts(path, content)):
        return
    note = f"up to {MAX_PROMPTS}, at the first one's steps and guidance, without sizes, seeds and negative prompts"
    draft.put("samples.prompts", [prompt["prompt"] for prompt in prompts[:MAX_PROMPTS]], scope, key, note=note)
    first = Scope([])
    first.own = {name: Setting(f"sample_prompts: {name}", value) for name, value in prompts[0].items()}
    draft.carry(first, SHARED_BY_ALL)


def _prompts(path: str, content: str) -> list[dict[str, Any]]:
    try:
        if path.endswith(".toml"):
            shared = parse(path, content, "TOML")["prompt"]
            listed = [shared | subset for subset in shared["subset"]]
        elif path.endswith(".json"):
            listed = parse(path, content, "JSON")
        else:
            listed = [line for line in content.splitlines() if not line.startswith("#")]
        prompts = [_from_line(prompt) if isinstance(prompt, str) else prompt for prompt in listed]
        return [prompt for prompt in prompts if prompt["prompt"].strip()]
    except (KeyError, TypeError, AttributeError):
        raise Refusal.of(path, "is not a list of sample prompts, each with a `prompt`") from None


def _from_line(line: str) -> dict[str, Any]:
    prompt, *options = line.split(" --")
    pairs = (option.split()[:2] for option in options if len(option.split()) > 1)
    return {"prompt": prompt} | {LETTERS[letter]: value.rstrip(",") for letter, value in pairs if letter in LETTERS}
