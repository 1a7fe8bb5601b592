"""Compares LoRAs that are trained on the small base with each `model.quantize`.

    uv run python benchmarks/quantised_quality.py FOLDER SUBJECT --output RUNS

FOLDER is the output of small_base.py. Each exported file is measured on the unquantized base, as a user would load it.
With one seed, all formats see the same examples and noise, and draw from the same noise.
"""

import argparse
from pathlib import Path
from statistics import fmean

from recipes import spread
from small_base import MODEL, Judge, train
from small_base_lora import Evaluation, loaded, lora_job

STEPS, PICTURES = 500, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", metavar="folder", type=lambda text: Path(text).resolve())
    parser.add_argument("subject")
    parser.add_argument("--output", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--formats", nargs="+", default=["none", "w8a8"])
    parser.add_argument("--seeds", type=int, default=4)
    arguments = parser.parse_args()
    base, subject, judge = arguments.base, arguments.subject, Judge(arguments.base / MODEL)

    print("| `quantize` | Outlier layers | Loss of the last 100 steps | Likeness |\n|---|---|---|---|")
    evaluations = [Evaluation(judge, base, subject, 1000 + seed, PICTURES) for seed in range(arguments.seeds)]
    for quantize in arguments.formats:
        results = []
        for seed, evaluation in enumerate(evaluations):
            changes = {"model": {"quantize": quantize}, "train": {"steps": STEPS}, "samples": {"prompts": []}}
            run = train(lora_job(base, subject, seed, changes), arguments.output / f"{quantize}-{subject}-{seed}")
            with loaded(judge, run, STEPS):
                likeness = evaluation.likeness()
            loss = fmean(row["loss"] for row in list(run.metrics())[-100:])
            results.append((len(run.manifest.outlier_layers or ()), loss, likeness))
        cells = map(spread, zip(*results, strict=True), (".0f", ".3f", ".2f"))
        print(f"| `{quantize}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
