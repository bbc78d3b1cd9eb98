"""Nothing in a row vanishes, under any of TRL's chat templates: it reaches the tokens, or the row is refused."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from factual_dpo import audit_pairs
from factual_dpo.data.layouts import standard_rows
from factual_dpo.data.tokens import Kind, encoded_groups, rendered_row
from factual_dpo.errors import UserError
from factual_dpo.models.chat_template import prompt_token_ids, template_options
from tests import tiny

TEMPLATES = {
    file.stem: file for file in sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
}
# As Mistral v0.3's does, it shows the system message only while the user's turn is the last.
SYSTEM_IN_LAST_TURN = (
    "{% for turn in messages %}{% if turn.role == 'user' %}[INST] "
    "{{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}{{ turn.content }}[/INST]"
    "{% elif turn.role == 'assistant' %} {{ turn.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments):
    function = {"name": "depth_of", "arguments": arguments}
    return assistant("", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "abcdefghi", "name": "depth_of"}


LAKE = {"type": "object", "properties": {"lake": {"type": "string", "description": "Its name."}}, "required": ["lake"]}
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "depth_of", "description": "Metres.", "parameters": LAKE}}]
}
# Words in capitals say where they belong: in the PROMPT, SCORED, in the answer but UNSCORED, or EARLIER reasoning.
PLAIN = {"prompt": [user("PROMPT1?")], "chosen": [assistant("SCORED1.")], "rejected": [assistant("Other.")]}
ROWS = {
    "plain": PLAIN,
    "system": PLAIN | {"system": "PROMPT0."},
    "turns in the prompt": PLAIN
    | {"system": "PROMPT0.", "prompt": [user("PROMPT2?"), assistant("PROMPT3."), user("PROMPT1?")]},
    "turns in the answer": PLAIN | {"chosen": [assistant("SCORED1."), user("UNSCORED1?"), assistant("SCORED2.")]},
    "a tool in the prompt": PLAIN
    | TOOLS
    | {"prompt": [user("PROMPT1?"), call({"lake": "PROMPT2"}), result("PROMPT3")]},
    "a call": PLAIN | TOOLS | {"chosen": [call('{"lake": "SCORED1"}')]},
    "a call and its result": PLAIN
    | TOOLS
    | {"chosen": [call({"lake": "SCORED1"}), result("UNSCORED1"), assistant("SCORED2.")]},
    "reasoning in tags": PLAIN | THINKING | {"chosen": "<think>\nSCORED2.\n</think>\n\nSCORED1."},
    "reasoning in a key": PLAIN | THINKING | {"chosen": [assistant("SCORED1.", reasoning_content="SCORED2.")]},
    "reasoning with thinking off": PLAIN | {"chosen": "<think>\nSCORED2.\n</think>\n\nSCORED1."},
    "earlier reasoning": PLAIN
    | {"prompt": [user("PROMPT2?"), assistant("PROMPT3.", reasoning_content="EARLIER1."), user("PROMPT1?")]},
}
# Of the templates that most people train with, the rows that they have no place for.
REFUSED = {
    "qwen2_5": set(),
    "qwen3": {"reasoning with thinking off"},
    "llama3_1": set(),
    "llama3": {"a tool in the prompt", "a call", "a call and its result"},
    "smollm2": {"a tool in the prompt", "a call", "a call and its result"},
}
FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # they render a string as nothing


@pytest.fixture(scope="module")
def tokenizer():
    made = tiny.make_tokenizer("qwen3")
    made.bos_token = "<|endoftext|>"
    return made


def as_trained(tokenizer, template, row):
    """The prompt's ids; the first answer's scored text and its other text; and what is remarked."""
    tokenizer.chat_template = TEMPLATES[template].read_text() if template in TEMPLATES else template
    ((where, standard),) = standard_rows([("rows.jsonl, line 1", row)])
    rendered = rendered_row(standard, where, tokenizer, None)
    (group,) = encoded_groups(tokenizer, [rendered], [where])
    ids, counts = group.answer_ids[0], group.kinds[0] != Kind.OTHER_TURN
    asked = prompt_token_ids(tokenizer, standard["prompt"], template_options(None, standard))
    assert group.prompt_ids.tolist() == asked
    return *map(tokenizer.decode, (asked, ids[counts], ids[~counts])), rendered.prompt.remarks


def words(kind, text):
    return set(re.findall(rf"(?<![A-Z]){kind}\d", str(text)))


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.slow
def test_every_piece_reaches_the_tokens_or_the_row_is_refused(tokenizer, template):
    refused = set()
    for name, row in ROWS.items():
        try:
            prompt, scored, unscored, remarks = as_trained(tokenizer, template, row)
        except UserError as refusal:
            assert str(refusal).startswith("rows.jsonl, line 1: "), name
            refused.add(name)
            continue
        for kind, text in (("PROMPT", prompt), ("SCORED", scored), ("UNSCORED", unscored)):
            assert words("(?:PROMPT|SCORED|UNSCORED|EARLIER)", text) - words("EARLIER", prompt) == words(kind, row), (
                name
            )
        assert words("EARLIER", prompt) == words("EARLIER", row) or remarks, name
        assert '\\"lake' not in scored, name
    assert refused == REFUSED.get(template, refused)
    assert ("plain" in refused) == (template.removesuffix("_training") in FOR_IMAGES)


def test_a_template_that_moves_the_system_message_keeps_it_in_the_prompt(tokenizer):
    prompt, scored, _, _ = as_trained(tokenizer, SYSTEM_IN_LAST_TURN, ROWS["system"])
    assert (prompt, scored) == ("[INST] PROMPT0. PROMPT1?[/INST]", " SCORED1.<|im_end|>")


def test_reasoning_that_a_template_cuts_from_past_turns_is_scored(tokenizer):
    prompt, scored, _, _ = as_trained(tokenizer, "deepseek_r1_distill", ROWS["reasoning with thinking off"])
    assert (prompt + scored).count("<think>") == 1
    assert scored.endswith("SCORED2.\n</think>\n\nSCORED1.<｜end▁of▁sentence｜>")


def test_reasoning_with_thinking_off_is_refused_with_advice_that_works(tokenizer):
    with pytest.raises(UserError, match=r"line 1: .*Set `chat_template_kwargs: {enable_thinking: true}`"):
        as_trained(tokenizer, "qwen3", ROWS["reasoning with thinking off"])
    _, scored, _, _ = as_trained(tokenizer, "qwen3", ROWS["reasoning with thinking off"] | THINKING)
    assert scored == "<think>\nSCORED2.\n</think>\n\nSCORED1.<|im_end|>\n"


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1"])
def test_arguments_stored_as_text_are_taught_as_an_object(tokenizer, template):
    assert ': {"lake": "SCORED1"}}' in as_trained(tokenizer, template, ROWS["a call"])[1]


def test_only_the_assistants_turns_are_scored(tokenizer):
    _, scored, unscored, _ = as_trained(tokenizer, "smollm2", ROWS["turns in the answer"])
    assert scored == "SCORED1.<|im_end|>\nSCORED2.<|im_end|>\n"
    assert unscored == "<|im_start|>user\nUNSCORED1?<|im_end|>\n<|im_start|>assistant\n"


def test_a_lost_message_is_noticed_though_its_words_stand_elsewhere(tokenizer):
    without_system = "{% for turn in messages if turn.role != 'system' %}{{ turn.content }}|{% endfor %}"
    with pytest.raises(UserError, match=r"leaves out the text of message 1 \(system\), 'PROMPT1\?'"):
        as_trained(tokenizer, without_system, PLAIN | {"system": "PROMPT1?"})


def test_options_that_reach_no_token_are_counted(tokenizer):
    unread = PLAIN | {"chat_template_kwargs": {"persona": "PROMPT2", "enable_thinking": False}}
    assert as_trained(tokenizer, "qwen3", unread)[3] == {
        "the template does not read `persona` of `chat_template_kwargs`"
    }
    raw = {"prompt": "How deep?", "chosen": " 9 m", "rejected": " 8 m"} | TOOLS
    assert rendered_row(raw, "row 1", tokenizer, None).prompt.remarks == {"raw text leaves out `tools`"}


def test_audit_refuses_the_rows_that_training_does(tiny_model, tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS.values())
    audit = audit_pairs(file, model=tiny_model("smollm2"))
    assert audit["refused_by_template"]["count"] == len(REFUSED["smollm2"])
    assert any("line 5: the model's chat template leaves out" in warning for warning in audit["warnings"])
