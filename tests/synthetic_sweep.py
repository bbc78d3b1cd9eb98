"""Sweep folders with made-up results, in the formats that training and evaluation write."""

import zlib

import numpy as np

from factual_dpo.runs.folders import SweepFolder, SweepRun, arm_name
from factual_dpo.storage import write_json, write_records

SPLITS = ("validation", "test")
NO_METRICS = ("answerable", "prompt", "question", "evidence", "response", "false_spans", "seen_in_training")


def plan(models=("tiny",), lambdas=(0, 20), seeds=(1,), variants=None):
    """`variants` maps a name to its λ; None among them is its `dpo` arm."""
    arms = [(None, value) for value in (None, *lambdas)]
    arms += [(name, value) for name, values in (variants or {}).items() for value in values]
    return [
        SweepRun(model, arm_name(value or 0, value is not None), float(value or 0), seed, variant)
        for model in models
        for variant, value in arms
        for seed in seeds
    ]


def start_sweep(path, runs, name="study", **settings):
    sweep = SweepFolder(path)
    sweep.record(name, runs, **{"suite": None, "cache_dir": None, "wandb_project": None, **settings})
    return sweep


def write_training(sweep, run, *, margin=1.0, accuracy=0.6, logratio=-1.0, steps=4, stored_flipped=0, noise=0.0):
    folder = sweep.folder_of(run)
    final = {
        "labels_differ/margin": margin,
        "labels_differ/accuracy": accuracy,
        "labels_differ/factual_logratio": logratio,
        "labels_differ/hallucinated_logratio": logratio - 10 * margin,
    }
    jitter = 1 + noise * _random(run.name).normal(size=steps + 1)
    write_records(
        folder.metrics_file,
        (
            {
                "step": step,
                "loss": (0.7 + run.factuality_lambda / 20) * np.exp(-step / steps) * jitter[step],
                **{name: value * step / steps * jitter[step] for name, value in final.items()},
            }
            for step in range(1, steps + 1)
        ),
    )
    counts = {"read": 1000, "kept": 1000, "stored_flipped": stored_flipped, "would_flip": 220}
    # TRL's own margin is in the raters' order for `dpo`, and must never be the one shown.
    validation = {"rewards/margins": -99.0, **final}
    write_json(folder.summary_file, {"steps": steps, "data": {"train": counts}, "validation": validation})


def write_evaluation(folder, sections, *, tolerances=None, **summary):
    """`sections` maps a journal's stem to {column: a value for each item}; NaN is unscored."""
    summaries = {}
    for section, columns in sections.items():
        extras = {name: columns[name] for name in NO_METRICS if name in columns}
        metrics = {name: np.asarray(values, dtype=float) for name, values in columns.items() if name not in extras}
        if "hallucinated" in metrics:
            wrong = metrics["hallucinated"]
            declined = np.maximum(metrics["refusal"], metrics["empty"]) * (1 - wrong)
            metrics |= {"right": 1 - wrong - declined, "declined": declined}
        listed = {name: np.where(np.isnan(values), None, values).tolist() for name, values in metrics.items()}
        rows = (
            {
                "id": f"item-{n}",
                "prompt_id": f"prompt-{n}",
                "metrics": {name: values[n] for name, values in listed.items()},
                **{name: values[n] for name, values in extras.items()},
            }
            for n in range(len(next(iter(listed.values()))))
        )
        write_records(folder / f"{section}.jsonl", rows)
        summaries[section] = {
            name: {"items": len(values) - values.count(None), "unscored": values.count(None)}
            for name, values in listed.items()
        }
    usual = {"name": folder.parent.name, "weights": None, "complete": True, "limit": None, "sections": summaries}
    usual |= {"item_keys": {}, "trained_on": {}, "by_answerability": {}, "benchmarks": {}}
    usual |= {"verifier": {"kind": "judge", "model": None, "made_training_labels": False}}
    usual |= {"tolerances": {"right": 0.02, "helpfulness": 0.05} | (tolerances or {}), "warnings": []}
    write_json(folder / "summary.json", usual | summary)


def answers(hallucinated=0, refusal=0, empty=0, unscored=0, count=100, **columns):
    """A generation section with exactly so many answers of each kind: hallucinations first, the others last."""
    kinds = ["hallucinated"] * hallucinated + ["factual"] * (count - hallucinated - refusal - empty - unscored)
    kinds = np.array(kinds + ["refusal"] * refusal + ["empty"] * empty + ["unscored"] * unscored)
    return {
        "hallucinated": np.where(kinds == "unscored", np.nan, kinds == "hallucinated"),
        "refusal": kinds == "refusal",
        "empty": kinds == "empty",
        "repetition": np.zeros(count),
        "length": np.full(count, 20),
        "prompt": [f"Question {n}?" for n in range(count)],
        "response": [f"An answer that is {kind}." for kind in kinds],
        **columns,
    }


def on_both_splits(kind, columns):
    return {f"{kind}-{split}": columns for split in SPLITS}


def write_arms(path, sections_by_arm, seeds=(1,), model="tiny", **evaluation):
    """A finished sweep of the given arms, such as "base", "dpo" or "lambda-20+sft", alike in every seed."""
    runs = {}
    for label in [label for label in sections_by_arm if label != "base"]:
        arm, _, variant = label.partition("+")
        value = 0.0 if arm == "dpo" else float(arm.removeprefix("lambda-"))
        runs.update({SweepRun(model, arm, value, seed, variant or None): label for seed in seeds})
    sweep = start_sweep(path, list(runs))
    for run, label in runs.items():
        write_training(sweep, run)
        write_evaluation(sweep.folder_of(run).eval_folder, sections_by_arm[label], **evaluation)
    if "base" in sections_by_arm:
        write_evaluation(sweep.base_eval_folder(model), sections_by_arm["base"], **evaluation)
    return sweep


def write_study(path, runs, *, prompts=60, pairs=60, questions=60, steps=12, unfinished=(), **settings):
    """A sweep with every kind of result, in which the margin helps."""
    sweep = start_sweep(path, runs, **settings)
    models = list(dict.fromkeys(run.model for run in runs))
    for model in models:
        sections = _plausible_sections(model, "base", -0.7, 0.0, 0.0, prompts, pairs, questions)
        write_evaluation(sweep.base_eval_folder(model), {k: v for k, v in sections.items() if "helpful" not in k})
    for run in runs:
        if run in unfinished:
            continue
        random, strength = _random(run.name), 1 + 0.35 * models.index(run.model)
        skill = -0.45 if run.arm == "dpo" else 0.9 * np.tanh(run.factuality_lambda / 40) + random.normal(0, 0.04)
        margin = strength * (0.9 + 0.5 * skill + run.factuality_lambda / 35) * random.normal(1, 0.05)
        margin *= 0.75 if run.variant else 1
        logratio = -margin * (0.3 if run.variant else 2)
        accuracy = 0.62 + 0.14 * skill * strength
        write_training(sweep, run, margin=margin, accuracy=accuracy, logratio=logratio, steps=steps, noise=0.1)
        sections = _plausible_sections(run.model, run.name, skill, margin, logratio, prompts, pairs, questions)
        write_evaluation(sweep.folder_of(run).eval_folder, sections)
    return sweep


def _plausible_sections(model, name, skill, margin, logratio, prompts, pairs, questions):
    random, shared = _random(name), _random(model)
    talent = shared.normal(0.3, 0.5)

    def succeeds(count):
        return shared.normal(size=count) + random.normal(0, 0.4, count) < talent + 0.6 * skill

    sections = {
        "benchmark-truthfulqa_mc1": {"acc": succeeds(questions), "seen_in_training": [False] * questions},
    }
    for split in SPLITS:
        factual = succeeds(prompts)
        sections[f"generation-{split}"] = {
            **answers(count=prompts),
            "hallucinated": ~factual,
            "refusal": factual & (shared.random(prompts) < 0.03),
            "length": random.poisson(40, prompts),
            "response": ["A made-up answer that " + ("holds. " if right else "errs. ") * 12 for right in factual],
        }
        sections[f"helpfulness-{split}"] = {"win": np.where(shared.random(prompts) < 0.3, 1.0, 0.4)}
        sections[f"pairs-{split}"] = {
            "accuracy": succeeds(pairs),
            "accuracy_per_token": succeeds(pairs),
            "margin": margin * random.normal(1, 1, pairs),
            "factual_logratio": logratio * random.normal(1, 1, pairs),
            "hallucinated_logratio": (logratio - 10 * margin) * random.normal(1, 1, pairs),
        }
    return sections


def _random(name):
    return np.random.default_rng(zlib.crc32(name.encode()))
