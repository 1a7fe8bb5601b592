import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tinct_core.errors import Failure
from tinct_core.runs import Report


@pytest.fixture
def base(bases, tmp_path):
    return shutil.copytree(bases("sd15"), tmp_path / "base")


def test_a_base_that_lacks_weights_is_not_filled_in_at_random(train, base):
    file = base / "text_encoder" / "model.safetensors"
    kept = {name: tensor.clone() for name, tensor in load_file(file).items() if "layers.1." not in name}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(Failure, match="text_encoder of base lacks 16 of its weights"):
        train(model={"base": str(base)})


@pytest.mark.parametrize("scheduler", ["LMSDiscreteScheduler", "DPMSolverSDEScheduler"])
def test_a_base_whose_scheduler_needs_another_package_trains_and_previews(train, base, scheduler):
    for file, change in (
        ("model_index.json", {"scheduler": ["diffusers", scheduler]}),
        ("scheduler/scheduler_config.json", {"_class_name": scheduler}),
    ):
        (base / file).write_text(json.dumps(json.loads((base / file).read_text()) | change))
    report = train(model={"base": str(base)}, samples={"prompts": ["a"], "steps": 2}).read(Report)
    assert (report.verified, report.failed_previews) == (True, [])
