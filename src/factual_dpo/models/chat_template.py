"""A conversation as the model reads it, with proof that the chat template left nothing of it out.

A template is a program, so the proof is by trial: the conversation is rendered again with a mark around each of its
pieces. A piece whose marks do not come out was dropped, and the marks that do come out say where each piece went.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from factual_dpo.errors import UserError
from factual_dpo.models.spellings import REASONING_KEYS, Spelling, arguments_of, spellings
from factual_dpo.models.spellings import Message as Message
from factual_dpo.models.turn_end import end_of_turn

Text = str | list[Message]
Span = tuple[int, int]
ANSWER_TURN_BREAK = "\n\n"  # between the assistant's turns, in the text that false spans count their characters in

_MARK = re.compile(r"⦃(\d+)⦄|⦅(\d+)⦆")
_THINK_TAG = re.compile(r"(</?think>)")
_HALF_TAG = re.compile(r"<[^<>]*$|\[[^\[\]]*$")
_ENDS_THINKING = re.compile(r"</think>\s*$")
_OPENS_THINKING = re.compile(r"<think>\s*$")
_NEED_NOT_BE_READ = ("enable_thinking", "chat_template", "tools")  # tools are looked for in the text
_OTHER_ROW_OR_MODEL = "Change or remove the row, or use a model whose template takes it."
_EARLIER_REASONING = "the template leaves out the reasoning of the prompt's earlier turns, as it does in generation"


class TemplateFault(UserError):
    """The template cannot show a conversation whole. The caller knows which row that is."""


@dataclass(frozen=True)
class RenderedAnswer:
    """`text` opens with the generation prompt. All places count its characters."""

    text: str
    turns: list[Span]  # the assistant's
    endings: list[Span]  # what closes each of them
    passages: list[tuple[int, Span]]  # of the assistant's own text: where each starts there, and its place here
    as_given: bool = True  # the template's own rendering of the whole conversation, in its first spelling

    def places(self, spans: Sequence[Sequence[int]]) -> list[Span]:
        """Where stretches of the assistant's own text went."""
        moved = (
            (max(first + start - origin, first), min(first + end - origin, last))
            for start, end in spans
            for origin, (first, last) in self.passages
        )
        return [(start, end) for start, end in moved if start < end]

    def unended(self) -> "RenderedAnswer":
        """Without what closes its last turn."""
        end = self.endings[-1][0] if self.endings else len(self.text)
        return RenderedAnswer(self.text[:end], self.turns, self.endings[:-1], self.passages, as_given=False)


def template_options(shared: Mapping[str, Any] | None, row: Mapping[str, Any]) -> dict[str, Any]:
    """What the chat template is given for one row. With thinking on, Qwen3 would score an empty think block."""
    try:
        tools, own = (_parsed(row.get(column)) for column in ("tools", "chat_template_kwargs"))
        # Arrow gives every row every key, with None where the row had none.
        own = {key: value for key, value in (own or {}).items() if value is not None}
    except (ValueError, AttributeError):
        raise TemplateFault("`tools` must be a JSON list, and `chat_template_kwargs` a JSON object.") from None
    return {"enable_thinking": False, **({"tools": tools} if tools else {}), **(shared or {}), **own}


def prompt_token_ids(tokenizer: Any, prompt: Text, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
    """The prompt as training sees it, for generation."""
    rendered = RenderedPrompt(tokenizer, prompt, template_options(chat_template_kwargs, {}))
    return rendered.sanitized_ids() or encode(tokenizer, [rendered.text], raw=rendered.is_raw)[0][0]


def encode(
    tokenizer: Any, texts: Sequence[str], *, raw: bool, offsets: bool = False
) -> tuple[list[list[int]], list[list[Span]]]:
    """Each text's ids and, if asked for, their characters. A template writes its own special tokens."""
    options = {"return_offsets_mapping": True} if offsets else {}
    if offsets and not getattr(tokenizer, "is_fast", False):
        raise UserError("False spans and answers of several turns need a fast tokenizer, which this model lacks.")
    encoded = tokenizer(text=list(texts), add_special_tokens=raw, verbose=False, return_attention_mask=False, **options)
    # Formatted text brings its own BOS.
    skips = [int(raw and ids[:2] == [tokenizer.bos_token_id] * 2) for ids in encoded["input_ids"]]
    places = [spans[skip:] for spans, skip in zip(encoded["offset_mapping"], skips, strict=True)] if offsets else []
    return [ids[skip:] for ids, skip in zip(encoded["input_ids"], skips, strict=True)], places


class RenderedPrompt:
    """The generation prompt. Answers are rendered to follow exactly this text, so training and generation agree."""

    def __init__(self, tokenizer: Any, prompt: Text, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._prompt = [] if isinstance(prompt, str) else prompt
        self.remarks: set[str] = set()  # what the user should know of this row, though it can be trained
        self.is_raw = isinstance(prompt, str)
        if isinstance(prompt, str):
            self.text = prompt
            self.remarks |= {"raw text leaves out `tools`"} if options.get("tools") else set()
            return
        if not (tokenizer.chat_template or options.get("chat_template")):
            raise UserError(
                f"The tokenizer of {tokenizer.name_or_path or 'this model'} has no chat template. Use the model's "
                "instruct version, or plain-string rows with `apply_chat_template: false`."
            )
        source = str(options.get("chat_template") or tokenizer.chat_template)
        unread = (name for name in options if name not in _NEED_NOT_BE_READ and name not in source)
        self.remarks |= {f"the template does not read `{name}` of `chat_template_kwargs`" for name in unread}
        self._spelling, self._rendering = self._best_prompt(prompt)
        self.text = self._rendering.text

    def answer(self, answer: Text) -> RenderedAnswer:
        eos = self._tokenizer.eos_token or ""
        if isinstance(answer, str):
            closing = end_of_turn(self._tokenizer, self._options.get("chat_template"))
            eos = closing if closing in self.text else eos  # a prompt that holds it is formatted already
            said = answer.rstrip().removesuffix(eos) if answer.rstrip().endswith(eos) else answer
            text = self.text + (answer if said != answer else answer + eos)
            end = len(self.text) + len(said)
            return RenderedAnswer(text, [(0, len(text))], [(end, len(text))], [(0, (len(self.text), end))])
        turns = _without_own_eos(answer, eos)
        try:
            return self._answer(turns)
        except TemplateFault as fault:
            fix = _OTHER_ROW_OR_MODEL
            with suppress(TemplateFault):
                RenderedPrompt(self._tokenizer, self._prompt, {**self._options, "enable_thinking": True})._answer(turns)
                fix = "Set `chat_template_kwargs: {enable_thinking: true}`, to train and evaluate with thinking on."
            raise TemplateFault(f"{fault} {fix}") from None

    def sanitized_ids(self, answer: Text | None = None) -> list[int] | None:
        """A tokenizer can be set to read control tokens in users' text as plain text. Only it knows those ids."""
        if self.is_raw or not getattr(self._tokenizer, "sanitize_control_tokens", False):
            return None
        turns = _without_own_eos(answer, self._tokenizer.eos_token or "") if isinstance(answer, list) else []
        conversation, options = self._spelling([*self._prompt, *turns], self._options)
        return self._tokenizer.apply_chat_template(
            conversation, add_generation_prompt=answer is None, return_dict=False, **options
        )

    def _best_prompt(self, prompt: list[Message]) -> tuple[Spelling, "_Rendering"]:
        causes, short_of_reasoning = [], None
        for spelling in spellings(self._tokenizer, prompt, self._options):
            try:
                rendering = self._render(prompt, spelling, generation=True)
            except TemplateFault as fault:
                causes.append(str(fault))
                continue
            lost = [piece.name for piece in rendering.lost(0) if piece.kind != "reasoning"]
            lost += [f"the tool `{name}`" for name in _tool_names(self._options) if name not in rendering.text]
            if lost:
                causes.append(f"the model's chat template leaves out {lost[0]}.")
            elif rendering.lost(0):
                short_of_reasoning = short_of_reasoning or (spelling, rendering)
            else:
                return spelling, rendering
        if short_of_reasoning is None:
            raise TemplateFault(f"{causes[0]} {_OTHER_ROW_OR_MODEL}")
        self.remarks.add(_EARLIER_REASONING)
        return short_of_reasoning

    def _answer(self, answer: list[Message]) -> RenderedAnswer:
        first, conversation = len(self._prompt), [*self._prompt, *answer]
        causes, near = [], None
        for number, spelling in enumerate(spellings(self._tokenizer, conversation, self._options, answer_from=first)):
            try:
                whole = self._render(conversation, spelling, generation=False)
            except TemplateFault as fault:
                causes.append(str(fault))
                continue
            start, left_over = whole.continuation_of(self._rendering, first)
            reasons = any(piece.turn == first and piece.kind == "reasoning" for piece in whole.pieces)
            if lost := whole.lost(first):
                causes.append(f"the model's chat template leaves out {lost[0].name}.")
            elif reasons and _ENDS_THINKING.search(self.text):
                causes.append("the answer holds reasoning, and the generation prompt rules that out.")
            elif not left_over and not (_OPENS_THINKING.search(self.text) and "</think>" not in whole.text[start:]):
                return self._joined(conversation, spelling, whole, start, as_given=number == 0)
            else:
                causes.append("the model's chat template opens the answer in another way than its generation prompt.")
                # Many templates end a generation prompt with a closed, empty thought that past turns do not have.
                if not reasons and not _OPENS_THINKING.search(self.text) and whole.opens_at(start, first):
                    near = near or (spelling, whole, start)
        if near is None:
            raise TemplateFault(causes[0])
        return self._joined(conversation, *near, as_given=False)

    def _joined(
        self, conversation: list[Message], spelling: Spelling, whole: "_Rendering", start: int, *, as_given: bool
    ) -> RenderedAnswer:
        """The generation prompt, and then the whole conversation's rendering from `start` on."""
        first, shift = len(self._prompt), len(self.text) - start
        turns, endings, passages, said = [], [], [], 0

        def end_of_turns(count: int, *, generation: bool) -> int:
            so_far = self._render(conversation[:count], spelling, generation=generation)
            return whole.continuation_of(so_far, count)[0] + shift

        for index, turn in enumerate(conversation[first:], first):
            if turn["role"] != "assistant":
                continue
            begin = 0 if index == first else end_of_turns(index, generation=True)
            is_last = index == len(conversation) - 1
            end = len(whole.text) + shift if is_last else end_of_turns(index + 1, generation=False)
            own = [(said + origin, (a + shift, b + shift)) for origin, (a, b) in whole.passages(index, turn["content"])]
            ends = [b + shift for number, (_, b) in whole.places.items() if whole.pieces[number].turn == index]
            turns.append((begin, end))
            endings.append((max([begin, *ends, *(b for _, (_, b) in own)]), end))
            passages += own
            said += len(turn["content"]) + len(ANSWER_TURN_BREAK) if turn["content"] else 0
        text = self.text + whole.text[start:]
        return RenderedAnswer(text, turns, endings, passages, as_given and text == whole.text)

    def _render(self, conversation: list[Message], spelling: Spelling, *, generation: bool) -> "_Rendering":
        def render(messages: list[Message]) -> str:
            spelled, options = spelling(messages, self._options)
            return self._tokenizer.apply_chat_template(
                spelled, tokenize=False, add_generation_prompt=generation, **options
            )

        try:
            text = render(conversation)
        except (TemplateError, TypeError, ValueError, KeyError, AttributeError) as error:
            raise TemplateFault(f"the model's chat template refuses it: {str(error).rstrip('.')}.") from None
        pieces: list[_Piece] = []
        marked = [_marked(turn, index, pieces) for index, turn in enumerate(conversation)]
        with suppress(TemplateError, TypeError, ValueError, KeyError, AttributeError):
            if _MARK.sub("", with_marks := render(marked)) == text:
                return _Rendering(text, pieces, _places_of_marks(with_marks))
        return _Rendering(text, pieces, _places_by_search(text, pieces))  # the template reads the text, marks and all


class _Piece(NamedTuple):
    turn: int
    role: str
    kind: str  # "text", "reasoning" or "tool call"
    text: str
    origin: int | None  # its place in the message's content, if it is part of that

    @property
    def name(self) -> str:
        return f"the {self.kind} of message {self.turn + 1} ({self.role}), {self.text[:40]!r}"


@dataclass(frozen=True)
class _Rendering:
    text: str
    pieces: list[_Piece]
    places: dict[int, Span] = field(default_factory=dict)  # by the piece's number

    def lost(self, from_turn: int) -> list[_Piece]:
        return [piece for n, piece in enumerate(self.pieces) if piece.turn >= from_turn and n not in self.places]

    def continuation_of(self, opening: "_Rendering", turns: int) -> tuple[int, str]:
        """Where this goes on after the rendering of its first `turns`, and the end of that which it does not have."""
        if self.text.startswith(opening.text):
            return len(opening.text), ""
        common = [number for number in opening.places if number in self.places]
        last = max(common, key=lambda number: opening.places[number][1], default=None)
        theirs, ours = (0, 0) if last is None else (opening.places[last][1], self.places[last][1])
        tail = opening.text[theirs:]
        shared = commonprefix([tail, self.text[ours : self._start_of(turns)]])
        shared = shared if shared == tail else _HALF_TAG.sub("", shared)
        return ours + len(shared), tail[len(shared) :]

    def opens_at(self, place: int, turn: int) -> bool:
        """Whether no header of the turn's lies after this place."""
        opener = next((piece for piece in self.pieces if piece.turn == turn), None)
        return not self.text[place : self._start_of(turn)].strip() or (
            opener is not None and opener.kind == "tool call"
        )

    def passages(self, turn: int, content: str) -> list[tuple[int, Span]]:
        """The stretches of a message's content that came through unchanged."""
        own = [(piece, self.places[n]) for n, piece in enumerate(self.pieces) if piece.turn == turn]
        found = [(piece.origin, place) for piece, place in own if piece.origin is not None]
        if found and (start := found[0][1][0] - found[0][0]) >= 0 and self.text.startswith(content, start):
            return [(0, (start, start + len(content)))]
        return found

    def _start_of(self, turn: int) -> int:
        return min((a for n, (a, _) in self.places.items() if self.pieces[n].turn >= turn), default=len(self.text))


def _marked(turn: Message, index: int, pieces: list[_Piece]) -> Message:
    """The message with a mark around each piece, inside its white space, which templates trim."""

    def mark(text: str, kind: str, origin: int | None = None) -> str:
        if not (core := text.strip()):
            return text
        lead = text.index(core)
        pieces.append(_Piece(index, turn["role"], kind, core, None if origin is None else origin + lead))
        return f"{text[:lead]}⦃{len(pieces) - 1}⦄{core}⦅{len(pieces) - 1}⦆{text[lead + len(core) :]}"

    marked: Message = turn | {
        key: mark(turn[key], "reasoning") for key in REASONING_KEYS if isinstance(turn.get(key), str)
    }
    content = turn.get("content") or ""
    parts = _THINK_TAG.split(content) if turn["role"] == "assistant" else [content]
    marked["content"], origin = "", 0
    for number, part in enumerate(parts):
        kind = "reasoning" if "</think>" in parts[number:] else "text"
        marked["content"] += part if number % 2 else mark(part, kind, origin)
        origin += len(part)
    if calls := turn.get("tool_calls"):
        marked["tool_calls"] = []
        for call in calls:
            function = call.get("function") or call
            name, arguments = mark(function["name"], "tool call"), arguments_of(function)
            if isinstance(arguments, dict):
                arguments = dict(
                    (key, mark(value, "tool call")) if isinstance(value, str) else (mark(key, "tool call"), value)
                    for key, value in arguments.items()
                )
            marked["tool_calls"].append({**call, "function": {**function, "name": name, "arguments": arguments}})
    return marked


def _places_of_marks(with_marks: str) -> dict[int, Span]:
    places: dict[int, Span] = {}
    starts, removed = {}, 0
    for mark in _MARK.finditer(with_marks):
        place, removed = mark.start() - removed, removed + len(mark[0])
        if mark[1]:
            starts[int(mark[1])] = place
        elif (number := int(mark[2])) in starts:
            places.setdefault(number, (starts[number], place))
    return places


def _places_by_search(text: str, pieces: Sequence[_Piece]) -> dict[int, Span]:
    places, position = {}, 0
    for number, piece in enumerate(pieces):
        forms = piece.text, json.dumps(piece.text, ensure_ascii=False)[1:-1]
        # From the start as well, since templates move a system message and sort a call's arguments.
        starts = (position, 0) if piece.role in ("system", "developer") or piece.origin is None else (position,)
        for form, start in ((form, start) for start in starts for form in forms):
            if (found := text.find(form, start)) >= 0:
                places[number] = found, found + len(form)
                position = position if piece.role in ("system", "developer") else max(position, found + len(form))
                break
    return places


def _tool_names(options: Mapping[str, Any]) -> Iterator[str]:
    for tool in options.get("tools") or ():
        if isinstance(tool, dict) and isinstance(name := (tool.get("function") or tool).get("name"), str):
            yield name


def _without_own_eos(answer: list[Message], eos: str) -> list[Message]:
    """A template adds its own."""
    content = (answer[-1].get("content") or "").rstrip()
    return (
        [*answer[:-1], answer[-1] | {"content": content.removesuffix(eos)}] if eos and content.endswith(eos) else answer
    )


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value else value
