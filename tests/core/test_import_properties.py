"""What holds for any settings: none is dropped, no token is copied, and the output is a job."""

import json
import re
import shlex
import tomllib

import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from tinct_core.errors import Refusal
from tinct_core.importers import diffusers_scripts, kohya_gui, kohya_rules
from tinct_core.importers.convert import RULES, import_job
from tinct_core.importers.draft import Lacking
from tinct_core.importers.ledger import Fate
from tinct_core.importers.scripts import SCRIPTS
from tinct_core.jobfile import parse_job

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)

HOLD_OTHERS = {"optimizer_args", "network_args"}
KEYS = sorted({*kohya_rules.RULES, *diffusers_scripts.RULES, *kohya_gui.RULES, *kohya_gui.RENAMED, "LoRA_type"})
ODD_TEXT = st.text("a1 \n\r\0\x1b\x85\u2028#=[\"'\\$%é", max_size=8)
ANYTHING = st.one_of(st.booleans(), st.integers(-2, 70), st.floats(), ODD_TEXT, st.lists(st.integers(), max_size=2))
FORMS = ["gui", "config", "dataset", *SCRIPTS]


def written(form, values):
    if form == "gui":
        return json.dumps({"LoRA_type": "Standard"} | values)
    if form == "config":
        return tomli_w.dumps({"network_dim": 4} | values)
    if form == "dataset":
        return tomli_w.dumps({"general": {}, "datasets": [{"subsets": [values]}]})
    return shlex.join(["python", f"{form}.py", "--seed=1", *(f"--{key}={value}" for key, value in values.items())])


def shown(text):
    try:
        result = import_job({"settings": text})
    except Refusal as refusal:
        return str(refusal)
    return f"{result.toml()}{result.warnings()}{result!r}"


@quick
@given(st.sampled_from(FORMS), st.dictionaries(st.sampled_from(KEYS) | ODD_TEXT, ANYTHING, max_size=3))
def test_any_input_gives_a_valid_job_or_a_refusal(form, values):
    try:
        result = import_job({"settings": written(form, values)})
    except Refusal:
        return
    assert parse_job(tomllib.loads(result.toml())) == result.job


@quick
@given(st.sampled_from(FORMS), st.lists(st.sampled_from(KEYS), min_size=1, max_size=6, unique=True))
def test_every_setting_is_listed_once(form, keys):
    values = dict.fromkeys([*(key for key in keys if key not in {*HOLD_OTHERS, "seed"}), "never_heard_of"], 1)
    try:
        result = import_job({"settings": written(form, values)})
    except Refusal:
        return
    names = [re.sub(r"^--|.*\.", "", outcome.name) for outcome in result.outcomes]
    comments = " ".join(line for line in result.toml().splitlines() if line.startswith("#"))
    assert [key for key in values if names.count(key) != 1 or key not in comments] == []
    assert result.outcomes[names.index("never_heard_of")].fate is Fate.UNKNOWN


def test_whatever_tinct_lacks_is_warned_of_when_it_is_on():
    for script in ("train_network", "train_dreambooth"):
        lacking = [key for key, rule in RULES[SCRIPTS[script].project].items() if isinstance(rule, Lacking)]
        result = import_job({"settings": written(script, dict.fromkeys(lacking, 0.37))})
        assert {each.name for each in result.outcomes if each.fate is Fate.LOST} == {f"--{key}" for key in lacking}


@quick
@given(
    st.sampled_from(FORMS),
    st.sampled_from(["hub_token", "huggingface_token", "wandb_api_key", "my_api_key", "HF_TOKEN"]),
    st.sampled_from(["output_name", "vae", "optimizer_type", "lr_scheduler", "instance_prompt", "seed", "whatever"]),
    st.binary(min_size=20, max_size=20),
)
def test_no_token_is_copied(form, secret_key, other_key, entropy):
    key, token = f"c0de{entropy.hex()}", f"hf_{entropy.hex()}"
    assert key not in shown(written(form, {secret_key: key, other_key: key}))
    assert key not in shown(written(form, {"innocent": key, "optimizer_args": key}))
    assert token not in shown(written(form, {other_key: token, token: 1}))
    script = f"export HF_TOKEN={key}\nwandb login {key}\n{key}\npython train_db.py --{other_key} $HF_TOKEN"
    assert key not in shown(script)
    assert key not in shown(f"python train_db.py --vae https://me:{key}@example.com/vae?token={key}")
