"""A model is prompted as it was trained, wherever its weights go."""

import pytest
from transformers import AutoTokenizer

from factual_dpo import evaluate, export
from factual_dpo.evaluation import pair_scores
from factual_dpo.models import generation
from tests import tiny
from tests.evaluation.made_runs import make_run, write_data, write_suite
from tests.training.trainers import ours

TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

ASKED = [{"role": "user", "content": "Rome?"}]


@pytest.fixture
def prompts_of(tmp_path, monkeypatch):
    """The texts that `eval` scores answers after, and generates after."""
    generated = {"verifier": {"kind": "reference"}, "max_new_tokens": 1}
    data = write_data(tmp_path / "held-out", answer="Paris")
    suite = write_suite(tmp_path / "suite.yaml", data=str(data), generation=generated, limit=1)
    scored, asked, score, generate = [], [], pair_scores.answer_logps, generation.generate

    def noting_score(model, items):
        scored.extend(item["prompt_ids"] for item in items)
        return score(model, items)

    def noting_generate(model, tokenizer, prompts, **options):
        asked.extend(prompts)
        return generate(model, tokenizer, prompts, **options)

    monkeypatch.setattr(pair_scores, "answer_logps", noting_score)
    monkeypatch.setattr(generation, "generate", noting_generate)

    def prompts_of(folder):
        scored.clear(), asked.clear()
        monkeypatch.setenv("FACTUAL_DPO_CACHE", f"{folder}-cache")  # or a copy would get its source's replies
        evaluate(folder, suite=suite, output_dir=f"{folder}-eval")
        assert scored and asked
        return tiny.make_tokenizer("qwen3").batch_decode(scored + asked)

    return prompts_of


def with_exports(folder):
    export(folder, output_dir=folder.with_name("adapter"))
    export(folder, output_dir=folder.with_name("merge"), merge=True)
    return [folder, folder.with_name("adapter"), folder.with_name("merge")]


@pytest.mark.parametrize(
    ("variables", "ending"),
    [(None, "</think>\n\n"), ({"enable_thinking": True}, "assistant\n"), ({"chat_template": TEMPLATE}, "<assistant>")],
    ids=["default", "thinking", "template"],
)
def test_a_run_and_its_exports_keep_the_recipes_mode(tiny_model, tmp_path, prompts_of, variables, ending):
    run = make_run(tmp_path / "run", tiny_model(), write_data(tmp_path / "data"), chat_template_kwargs=variables)
    for folder in with_exports(run.path):
        assert all(prompt.endswith(ending) for prompt in prompts_of(folder))
    assert (AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE) == (ending == "<assistant>")
    for folder in (tmp_path / "adapter", tmp_path / "merge"):  # as a server asks, with no variables
        served = AutoTokenizer.from_pretrained(folder)
        assert served.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True).endswith(ending)


@pytest.mark.parametrize("peft", ["lora", None])
def test_what_the_trainer_saved_keeps_its_template_and_variables(tiny_model, tmp_path, prompts_of, peft):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.chat_template = "{{ motto }}" + TEMPLATE
    options = {"trainer_options": {"processing_class": tokenizer}, "chat_template_kwargs": {"motto": "Be true."}}
    ours(tiny_model(), out := tmp_path / "out", peft=peft, **options).save_model()
    for folder in with_exports(out) if peft else [out]:
        assert all(prompt.startswith("Be true.<user>") for prompt in prompts_of(folder))
