"""What was trained is what is measured and shipped."""

import json
import math
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from typer.testing import CliRunner

from factual_dpo import evaluate, export, train_recipe
from factual_dpo.cli.app import app
from factual_dpo.errors import UserError
from factual_dpo.models import loading
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.recipes.reading import stored_recipe
from factual_dpo.runs.folders import RunFolder
from tests import tiny
from tests.evaluation.made_runs import column, make_run, plain_logp, write_data, write_suite
from tests.parts import load_causal_lm
from tests.training.trainers import lora, ours, update

pytestmark = pytest.mark.slow

KEYS = {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear", "dtype": "float32", "bf16": False}
KEYS |= {"use_cpu": True, "report_to": "none", "max_steps": 2, "pairs_per_step": 4, "learning_rate": 1e-2}
KEYS |= {"factuality_lambda": 0, "logging_steps": 1, "disable_tqdm": True}


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def logp(model, answer=(44, 270, 9, 2)):
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str | Path) else model
    return plain_logp(model.eval(), [5, 80, 301, 17], list(answer))


def close(value):
    return pytest.approx(value, abs=2e-4)


def train(model, data, run, **keys):
    return train_recipe(None, model_name_or_path=str(model), dataset_name=str(data), output_dir=str(run), **KEYS | keys)


def margin(target, **options):
    return evaluate(target, **options)[Path(target).name]["sections"]["pairs-validation"]["margin"]["value"]


def assert_measured_as_trained(run, summary):
    assert RunFolder(run).metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert margin(run) == close(summary["validation"]["labels_differ/margin"])
    assert max(map(abs, column(run / "eval" / "pairs-validation.jsonl", "margin"))) > 0.01


def adapt(model, **options):
    torch.manual_seed(0)
    model = get_peft_model(model, lora(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


def merged(source, **options):
    export(source, output_dir=f"{source}-merged", merge=True, **options)
    return f"{source}-merged"


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    text = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["linear_attention", "full_attention"]}
    text |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")} | {"initializer_range": 0.1}
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_position_embeddings": 4})
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    tiny.make_tokenizer("qwen3").save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def test_a_model_that_also_takes_images_keeps_its_class(qwen3_5, data, tmp_path):
    run = tmp_path / "run"
    assert_measured_as_trained(run, train(qwen3_5, data, run))
    expected = logp(
        PeftModel.from_pretrained(transformers.Qwen3_5ForConditionalGeneration.from_pretrained(qwen3_5), run)
    )
    assert abs(expected - logp(qwen3_5)) > 0.01
    assert logp(merged(run)) == close(expected)
    assert (tmp_path / "run-merged" / "preprocessor_config.json").exists()
    assert logp(load_causal_lm(run)[0]) == close(expected)

    export(run, output_dir=tmp_path / "adapter")
    snippet = (tmp_path / "adapter" / "README.md").read_text().split("```python")[1].split("```")[0]
    with chdir(tmp_path / "adapter"):
        exec(snippet, names := {})
    assert logp(names["model"]) == close(expected)

    # An earlier release's results, which are the base model's.
    summary = json.loads((file := run / "eval" / "summary.json").read_text())
    file.write_text(
        json.dumps({key: value for key, value in summary.items() if key != "weights"} | {"format_version": 1})
    )
    with pytest.raises(UserError, match="are of other weights"):
        export(run, output_dir=tmp_path / "stale")


def test_an_adapter_on_only_the_text_part_loads_on_that(qwen3_5, tmp_path):
    model = adapt(AutoModelForCausalLM.from_pretrained(qwen3_5))
    model.save_pretrained(tmp_path / "sft")
    assert logp(load_causal_lm(tmp_path / "sft")[0]) == close(logp(model))
    assert logp(merged(tmp_path / "sft")) == close(logp(model))


@pytest.mark.parametrize("fault", ["renamed", "missing", "cut short"])
def test_an_adapter_that_does_not_fit_is_refused_everywhere(tiny_model, data, tmp_path, fault):
    run = make_run(tmp_path / "run", tiny_model(), data).path
    file = run / "adapter_model.safetensors"
    stored = {name: weight.clone() for name, weight in load_file(file).items()}
    name, weight = stored.popitem()
    if fault == "cut short":
        file.write_bytes(file.read_bytes()[:-100])
    else:
        save_file(
            stored | ({name: weight, name.replace("layers", "blocks"): weight + 1} if fault == "renamed" else {}), file
        )
    for use in (
        lambda: evaluate(run),
        lambda: export(run, output_dir=tmp_path / "out"),
        lambda: merged(run),
        lambda: load_causal_lm(run),
        lambda: train(run, data, tmp_path / "next"),
    ):
        with pytest.raises(UserError, match="cut short" if fault == "cut short" else "does not fit"):
            use()
    assert not (tmp_path / "out").exists()


def test_export_refuses_a_changed_base_and_the_figures_of_other_weights(data, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3")
    run = make_run(tmp_path / "run", model, data).path
    evaluate(run)
    make_run(run, model, data, seed=1)
    with pytest.raises(UserError, match="are of other weights"):
        export(run, output_dir=tmp_path / "out")
    evaluate(run)
    export(run, output_dir=tmp_path / "out")
    tiny.save_model(tmp_path / "model", "qwen3", seed=1)
    for merge in (False, True):
        with pytest.raises(UserError, match=r"`model_name_or_path` .* has changed"):
            export(run, output_dir=tmp_path / "other", merge=merge)


def test_a_recipe_continues_an_adapter_with_added_tokens(data, tmp_path):
    base, sft, run = tiny.save_model(tmp_path / "model", "qwen3"), tmp_path / "sft", tmp_path / "run"
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens([f"<extra {number}>" for number in range(388 - len(tokenizer))])
    model.resize_token_embeddings(388, mean_resizing=False)
    model = adapt(model, r=2)
    model.save_pretrained(sft)
    tokenizer.save_pretrained(sft)

    assert_measured_as_trained(run, train(sft, data, run))
    start = stored_recipe(run / "recipe.yaml").model.ref(run).base
    assert logp(Loader().load(start)[0], [387]) == close(logp(model, [387]))
    model.load_adapter(run, "trained")
    model.set_adapter("trained")
    assert logp(merged(run), [387]) == close(logp(model, [387]))
    assert "lora_r" not in (tmp_path / "run-merged" / "README.md").read_text()

    tiny.save_model(base, "qwen3", seed=1)
    with pytest.raises(UserError, match="has changed"):
        evaluate(run)


def test_embeddings_that_came_with_an_adapter_leave_with_it(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    model.get_input_embeddings().weight.data[1:] *= 2
    adapt(model).save_pretrained(tmp_path / "sft", save_embedding_layers=True)
    trainer = ours(str(tmp_path / "sft"), tmp_path / "out", peft=None)
    trainer.train()
    trainer.save_model()
    assert logp(merged(tmp_path / "out")) == close(logp(trainer.model))


@pytest.mark.parametrize("four_bit", [False, True])
def test_what_the_trainer_saved_is_evaluated_and_exported_as_it_trained(tiny_model, data, tmp_path, four_bit):
    quantised = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": "cpu"}}
    options = {"rms_norm_eps": 0.01} | (quantised if four_bit else {})
    trainer = ours(tiny_model(), out := tmp_path / "out", model_init_kwargs=options)
    trainer.train()
    trainer.save_model()
    expected = logp(trainer.model)
    export(out, output_dir=tmp_path / "copy")
    assert logp(Loader().load(ModelRef.of(str(tmp_path / "copy")))[0]) == close(expected)
    assert logp(load_causal_lm(out)[0]) == close(expected)
    assert logp(merged(out)) == close(expected)

    suite = write_suite(tmp_path / "suite.yaml", data=str(data))
    (adapter,), (whole,) = (
        evaluate(folder, suite=suite, output_dir=f"{folder}-eval").values() for folder in (out, f"{out}-merged")
    )
    assert adapter["sections"] == whole["sections"]


def test_an_adapter_is_refused_on_a_base_that_it_did_not_train_on(tmp_path):
    base = tiny.save_model(tmp_path / "model", "qwen3")
    changed_in_memory = adapt(AutoModelForCausalLM.from_pretrained(base)).merge_and_unload()
    ours(changed_in_memory, tmp_path / "a").save_model()
    with pytest.raises(UserError, match="was trained on other weights"):
        merged(tmp_path / "a")

    thawed = adapt(AutoModelForCausalLM.from_pretrained(base))
    thawed.get_base_model().model.norm.requires_grad_(True)
    ours(thawed, tmp_path / "b", peft=None, trainer_options={"ref_model": changed_in_memory}).save_model()
    with pytest.raises(UserError, match=r"model\.norm\.weight trained too"):
        export(tmp_path / "b", output_dir=tmp_path / "out")

    ours(base, tmp_path / "c").save_model()
    tiny.save_model(base, "qwen3", seed=1)
    with pytest.raises(UserError, match="has changed since"):
        export(tmp_path / "c", output_dir=tmp_path / "out")
    (tmp_path / "c" / "origin.json").unlink()  # as it advises
    export(tmp_path / "c", output_dir=tmp_path / "out")


@pytest.mark.parametrize("use_peft", [True, False])
def test_a_checkpoint_is_measured_and_exported_with_its_runs_settings(tiny_model, data, tmp_path, use_peft):
    keys = {
        "save_strategy": "steps",
        "save_steps": 1,
        "use_peft": use_peft,
        "model_init_kwargs": {"rms_norm_eps": 0.01},
    }
    run = tmp_path / "run"
    assert_measured_as_trained(run, summary := train(tiny_model(), data, run, **keys))
    (run / "summary.json").unlink()
    assert margin(run / "checkpoint-2") == close(summary["validation"]["labels_differ/margin"])
    assert margin(run / "checkpoint-1") != close(summary["validation"]["labels_differ/margin"])
    card = Path(merged(run / "checkpoint-1"), "README.md").read_text()
    assert f"| pairs-validation | margin | {margin(run / 'checkpoint-1'):.4f}" in card
    assert "weights of checkpoint-1" in card


def test_a_moved_project_works_also_when_another_takes_its_place(tmp_path, monkeypatch):
    old, new = tmp_path / "old", tmp_path / "deeper" / "new"
    tiny.save_model(old / "models" / "base", "qwen3")
    write_data(old / "data")
    monkeypatch.chdir(old)
    adapt(AutoModelForCausalLM.from_pretrained("models/base")).save_pretrained("models/sft")
    summary = train("models/sft", "data", "runs/a")
    expected = logp("runs/a")
    monkeypatch.chdir(tmp_path)
    shutil.move(old, new)
    assert_measured_as_trained(new / "runs" / "a", summary)
    assert not old.exists()

    tiny.save_model(old / "models" / "base", "qwen3", seed=1)
    shutil.copytree(new / "models" / "sft", old / "models" / "sft")
    write_data(old / "data", h_w=0, h_l=1)
    assert_measured_as_trained(new / "runs" / "a", summary)
    export(new / "runs" / "a", output_dir=tmp_path / "adapter")
    assert logp(merged(new / "runs" / "a")) == close(expected)
    assert logp(tmp_path / "adapter") == close(expected)


def test_a_stored_study_that_was_moved_keeps_its_results(tmp_path):
    study = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "study")  # it names /STUDY
    run = study / "sweep" / "model" / "dpo" / "seed-0"
    assert logp(merged(run)) == close(
        logp(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(study / "model"), run))
    )
    assert ModelRef.of(str(run)).files.base == str(study / "model")
    for results in study.glob("sweep/model/*/seed-0/eval"):
        (results / "work").mkdir(exist_ok=True)  # git keeps no empty folder
    stored = {file: file.read_bytes() for file in study.glob("sweep/model/base/eval/**/*.jsonl")}
    assert list(evaluate(study / "sweep")) == ["model/base", "model/dpo/seed-0", "model/lambda-0/seed-0"]
    assert stored == {file: file.read_bytes() for file in study.glob("sweep/model/base/eval/**/*.jsonl")}


def small_update(folder, model, data, **keys):
    run = make_run(folder, model, data, **keys).path
    stored = load_file(file := run / "adapter_model.safetensors")
    save_file({name: weight * (0.002 if "lora_B" in name else 1) for name, weight in stored.items()}, file)
    return run


@pytest.mark.parametrize("four_bit", [False, True])
def test_a_merge_that_rounding_would_spoil_is_refused_or_widened(tiny_model, data, tmp_path, four_bit, monkeypatch):
    run = small_update(tmp_path / "run", tiny_model(), data, dtype="bfloat16", load_in_4bit=four_bit)
    with pytest.raises(UserError, match=r"(?s)in bfloat16 differs from its adapter.*--dtype float32"):
        merged(run, dtype="bfloat16")
    assert not (tmp_path / "run-merged").exists()
    as_measured = Loader().load(stored_recipe(run / "recipe.yaml").model.ref(run))[0]
    assert logp(merged(run)) == close(logp(as_measured))
    assert json.loads((tmp_path / "run-merged" / "export.json").read_text())["merge"]["dtype"] == "float32"


def test_a_merge_that_loses_the_adapter_is_an_error(tiny_model, data, tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", tiny_model(), data).path
    monkeypatch.setattr(PeftModel, "merge_and_unload", lambda model, **_: model.unload(), raising=False)
    with pytest.raises(UserError, match="in float32 differs from its adapter"):
        merged(run)


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [5, 44]}],
)
def test_trained_embeddings_of_a_tied_model_survive_a_merge(tiny_model, tmp_path, options):
    model = adapt(AutoModelForCausalLM.from_pretrained(tiny_model("smollm2")), **options)
    model.save_pretrained(tmp_path / "adapter")
    assert logp(merged(tmp_path / "adapter")) == close(logp(model))


def test_a_merge_is_read_back_where_it_fits(tiny_model, data, tmp_path, monkeypatch):
    """On a stand-in for a GPU that holds only the 4-bit model."""
    asked, place = [], loading.placement

    def placement(dtype, device, four_bit=None):
        asked.append((device, bool(four_bit)))
        if device == "cuda:0" and not four_bit:
            raise torch.OutOfMemoryError
        return place(dtype, "cpu", four_bit)

    monkeypatch.setattr("factual_dpo.models.gpus.visible_devices", lambda: ["cuda:0"])
    monkeypatch.setattr(loading, "placement", placement)
    merged(make_run(tmp_path / "run", tiny_model(), data, load_in_4bit=True).path)
    assert asked[-2:] == [("cuda:0", False), ("cpu", False)]
    assert ("cpu", True) not in asked


def test_half_precision_is_the_recipes_or_what_the_gpu_has(tiny_model, data, tmp_path, monkeypatch):
    recipe = stored_recipe(make_run(tmp_path / "run", tiny_model(), data).recipe_file)
    for keys in ({"dtype": "float16"}, {"dtype": "auto", "fp16": True}, {"model_init_kwargs": {"dtype": "float16"}}):
        assert Loader().load(recipe.with_keys(**keys).model.ref(tmp_path / "run"))[0].dtype == torch.float16
    for native, expected in ((True, torch.bfloat16), (False, torch.float16)):
        monkeypatch.setattr(
            torch.cuda, "is_bf16_supported", lambda including_emulation=True, has=native: has or including_emulation
        )
        assert loading.placement("auto", "cuda:0")["dtype"] == expected


def test_a_merge_that_cannot_be_read_back_is_kept_under_another_name(tiny_model, data, tmp_path, monkeypatch):
    run, load = make_run(tmp_path / "run", tiny_model(), data).path, Loader.load

    def short_of_memory(loader, weights):
        if weights.trained not in (None, run):
            raise MemoryError
        return load(loader, weights)

    monkeypatch.setattr(Loader, "load", short_of_memory)
    with pytest.raises(UserError, match="out of memory") as refusal:
        merged(run)
    (kept,) = tmp_path.glob("run-merged*")
    assert "unchecked" in kept.name and f"kept in {kept}" in str(refusal.value)
    assert logp(kept) == close(logp(run))


def test_export_changes_nothing_that_it_reads(data, tmp_path):
    run = make_run(tmp_path / "run", model := tiny.save_model(tmp_path / "model", "qwen3"), data).path
    (tmp_path / "link").symlink_to(run)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for output in (run, model, data, tmp_path, tmp_path / "link", run / "recipe.yaml", run / "x" / ".."):
        with pytest.raises(UserError, match="is in use"):
            export(run, output_dir=output, merge=True)
    for output in (run / "eval", run / "checkpoint-9" / "merge"):
        with pytest.raises(UserError, match="belongs to the run"):
            export(run, output_dir=output)
    export(run, output_dir=run / "merge", merge=True)
    export(run, output_dir=run / "adapter")
    export(run / "adapter", output_dir=tmp_path / "model" / "merge", merge=True)
    assert before == {file: file.read_bytes() for file in before}
    assert evaluate(run)


def test_the_advice_on_a_base_that_is_gone_works(data, tmp_path):
    old, new = tmp_path / "model", tmp_path / "elsewhere"
    run = make_run(tmp_path / "run", tiny.save_model(old, "qwen3"), data).path
    export(run, output_dir=(adapter := tmp_path / "adapter"))
    expected = logp(run)
    old.rename(new)
    for source, file in ((adapter, adapter / "adapter_config.json"), (run, run / "recipe.yaml")):
        for use in (merged, partial(evaluate, suite=write_suite(tmp_path / "suite.yaml", data=str(data)))):
            with pytest.raises(UserError, match=f"(?s){old}.* in {file}"):
                use(source)
        file.write_text(file.read_text().replace(str(old), str(new)))
        assert logp(merged(source)) == close(expected)


@pytest.mark.parametrize("file", ["origin.json", "adapter_config.json"])
@pytest.mark.parametrize("text", ["", "[1]", '{"max_length": "long"}'])
def test_a_damaged_file_beside_an_adapter_is_named(tiny_model, tmp_path, file, text):
    adapt(AutoModelForCausalLM.from_pretrained(tiny_model())).save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter" / file).write_text(text)
    with pytest.raises(UserError, match=file):
        export(tmp_path / "adapter", output_dir=tmp_path / "out")


def test_an_adapters_folder_cannot_allow_code_to_run(tmp_path):
    options = {"trust_remote_code": True, "weights_only": False, "_attn_implementation": "x", "rms_norm_eps": 0.01}
    (tmp_path / "origin.json").write_text(json.dumps({"model_init_kwargs": options}))
    assert ModelRef.of(str(tmp_path)).options == {"rms_norm_eps": 0.01}


def test_a_new_adapter_trains_on_the_merge_that_the_refusal_names(tiny_model, tmp_path):
    adapt(AutoModelForCausalLM.from_pretrained(tiny_model())).save_pretrained(sft := str(tmp_path / "sft"))
    with pytest.raises(UserError, match="factual-dpo export ADAPTER --output_dir DIR --merge"):
        ours(sft, tmp_path)
    assert CliRunner().invoke(app, ["export", sft, "--output_dir", str(tmp_path / "merge"), "--merge"]).exit_code == 0
    trainer = ours(str(tmp_path / "merge"), tmp_path / "out")
    assert logp(trainer.model) == close(logp(sft))
    assert update(trainer).norm() > 0
