import pytest
import torch

from factual_dpo.bundled import bundled
from factual_dpo.errors import UserError
from factual_dpo.recipes.reading import parse_flags, read_recipe
from factual_dpo.recipes.recipe import write_recipe
from factual_dpo.training import run
from tests import tiny

FAMILIES = {"qwen2.5-14b": "qwen2", "qwen3-8b": "qwen3", "llama3-8b": "llama", "smollm2-135m": "smollm2"}
FAMILIES |= {"mistral-7b": "mistral", "gemma3-12b": "gemma3-vision", "qwen3-30b-a3b": "qwen3-moe"}
SMALL = bundled("recipes/smollm2-135m/fdpo.yaml")


@pytest.mark.parametrize("arm", ["fdpo", "dpo"])
@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.slow
def test_each_recipe_trains_and_resolves_to_what_it_says(tiny_model, tmp_path, monkeypatch, model, arm):
    built, build = [], run.build_trainer
    monkeypatch.setattr(run, "build_trainer", lambda *args: built.append(build(*args)) or built[0])
    summary = run.train_recipe(
        bundled(f"recipes/{model}/{arm}.yaml"),
        model_name_or_path=tiny_model(FAMILIES[model]),
        dataset_name=tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.make_pairs(40)),
        output_dir=tmp_path / "run",
        use_cpu=True,
        max_steps=2,
        report_to="none",
    )
    (trainer,) = built
    is_large, has_experts = model != "smollm2-135m", model == "qwen3-30b-a3b"
    assert (summary["path"], summary["steps"]) == ("packed", 2)
    assert summary["arm"] == {"dpo": "dpo", "fdpo": "lambda-100" if is_large else "lambda-20"}[arm]
    assert summary["pairs_per_step"] == (32 if is_large else 16)
    assert getattr(trainer.model, "is_loaded_in_4bit", False) == (is_large and not has_experts)
    assert trainer.model.get_input_embeddings().weight.dtype == (torch.bfloat16 if is_large else torch.float32)
    trained = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    assert len(trained) == 2 * (4 if has_experts else 7) * 2 and {p.dtype for p in trained.values()} == {torch.float32}
    assert all(p.any() for p in trained.values())


def test_the_baseline_differs_from_fdpo_in_the_method_alone():
    for model in FAMILIES:
        fdpo, dpo = (read_recipe(bundled(f"recipes/{model}/{arm}.yaml")).flat() for arm in ("fdpo", "dpo"))
        assert {key for key in fdpo if fdpo[key] != dpo[key]} == {"factuality_lambda", "label_flipping"}


def test_flags_win_and_are_typed_like_keys(tmp_path):
    flags = ["--config", str(SMALL), "--factuality_lambda=3", "--label_flipping", "false", "--max_length", "64"]
    flags += ["--loss_type", "sigmoid", "sft", "--loss_weights", "1", "0.5", "--report_to", "wandb"]
    flags += ["--chat_template_kwargs", '{"enable_thinking": true}', "--save_strategy", "no", "--no_packing"]
    flags += ["--activation_checkpointing", "true", "--lora_target_modules", "q_proj", "--output_dir", "007"]
    recipe = read_recipe(*parse_flags(flags))
    expected = {"factuality_lambda": 3.0, "label_flipping": False, "max_length": 64, "loss_type": ["sigmoid", "sft"]}
    expected |= {"loss_weights": [1.0, 0.5], "report_to": ["wandb"], "chat_template_kwargs": {"enable_thinking": True}}
    expected |= {"save_strategy": "no", "packing": False, "activation_checkpointing": True, "output_dir": "007"}
    assert recipe == read_recipe(SMALL).with_keys(**expected, lora_target_modules=["q_proj"])
    write_recipe(tmp_path / "copy.yaml", recipe.flat())
    assert read_recipe(tmp_path / "copy.yaml") == recipe


def test_yaml_as_people_write_it(tmp_path):
    text = "\ufeffmodel_name_or_path: m\r\ndataset_name: d\r\nlearning_rate: 1e-6\r\n"
    text += "save_strategy: no\r\nloss_type: sigmoid\r\n"
    (tmp_path / "recipe.yaml").write_bytes(text.encode())
    recipe = read_recipe(tmp_path / "recipe.yaml").flat()
    assert (recipe["learning_rate"], recipe["save_strategy"], recipe["loss_type"]) == (1e-6, "no", ["sigmoid"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("factuality_lamda: 2", r"recipe.yaml: unknown key `factuality_lamda`. Did you mean `factuality_lambda`"),
        ("beta: high", "`beta` cannot be 'high'"),
        ("beta: true", "`beta` cannot be true"),
        ("beta:", "`beta` cannot be None"),
        ("pairs_per_step: 2.5", "`pairs_per_step` cannot be"),
        ("dtype: half", "`dtype` cannot be"),
        ("lr_scheduler_type: cosin", "Did you mean `cosine`"),
        ("report_to: wand", "Did you mean `wandb`"),
        ("max_prompt_length: 256", "Use `max_length`"),
        ("hub_token: hf_secret", r"^(?!.*hf_secret).*HF_TOKEN"),
        ("load_in_4bit: true", "use_peft"),
        ("weight_decay: nan", "`weight_decay` must be a number from 0 up, not nan"),
        ("adam_epsilon: .inf", "`adam_epsilon` must be"),
        ("loss_weights: -1", "`loss_weights` must be numbers from 0 up"),
        ("seed: -1", "`seed` must be a whole number from 0"),
        ("learning_rate: 0", "would change no weight"),
        ("num_train_epochs: 0", "`num_train_epochs` must be"),
        ("sft_answers: factual", "Add `sft` to `loss_type`"),
        ("sft_answers: best", "Add `sft` to `loss_type`"),
        ("preference_weight: 0", "`preference_weight` must be a number above 0"),
        ("preference_weight: 10\nfactuality_lambda: 7\nlabel_flipping: false", "`label_flipping: false` forbids"),
        ("loss_type: sft\nsft_answers: best\nfactuality_lambda: 7", "set `preference_weight`"),
        ("deepspeed: zero3.json", "`deepspeed"),
        ("format_version: 3", "format_version 3"),
    ],
)
def test_a_bad_key_is_named(tmp_path, line, message):
    (tmp_path / "recipe.yaml").write_text(f"model_name_or_path: m\ndataset_name: d\n{line}\n")
    with pytest.raises(UserError, match=message):
        read_recipe(tmp_path / "recipe.yaml")


def test_an_old_recipes_faults_come_at_once_and_plain_renames_are_taken(tmp_path, capsys):
    renamed = "model_name_or_path: m\ntorch_dtype: float16\nwarmup_ratio: 0.2\n"
    file = tmp_path / "recipe.yaml"
    file.write_text(renamed + "dataset_mixer: {a.jsonl: 1}\ndataset_splits: [train]\nmax_prompt_length: 9\nbeta: -1\n")
    with pytest.raises(UserError) as refusal:
        read_recipe(file)
    for key in ("torch_dtype", "warmup_ratio", "dataset_mixer", "dataset_splits", "max_prompt_length", "beta"):
        assert f"`{key}`" in str(refusal.value)

    file.write_text(renamed + "dataset_name: [a.jsonl, b.jsonl]\n")
    recipe = read_recipe(file)
    assert (recipe.model.dtype, recipe.schedule.warmup_steps) == ("float16", 0.2)
    assert recipe.data.names == ["a.jsonl", "b.jsonl"]
    assert "`warmup_ratio` is read as `warmup_steps`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--factuality_lam", "2"], "Did you mean `factuality_lambda`"),
        (["--beta", "high"], "--beta"),
        (["recipe.yaml"], "--config"),
        (["--config", "absent.yaml"], "absent.yaml"),
        ([], "model_name_or_path"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        read_recipe(*parse_flags(flags))
