"""Short ways to a model, a chat and a verifier, for tests of what lies beneath the commands."""

from factual_dpo.answers import scorer
from factual_dpo.answers.grader import Grader, answer_of
from factual_dpo.answers.question import Question
from factual_dpo.models import chat
from factual_dpo.models.ref import Loader, ModelRef
from factual_dpo.models.settings import ChatSettings
from factual_dpo.models.vllm import VllmServer
from factual_dpo.verifiers.interface import ScoredAnswer


def load_causal_lm(name, **more):
    return Loader().load(ModelRef.of(str(name), **more))


def open_chat(name, vllm_url=None, **settings):
    model, settings = ModelRef.of(str(name)), ChatSettings.of(settings)
    return VllmServer(vllm_url, model, settings) if vllm_url else chat.open_chat(model, settings)


def open_verifier(settings):
    return settings.verifier_class.open(settings)


def score_answers(verifier, rows):
    """The verifier's own scores of whole answers, in one call and without a cache."""
    answers = [answer_of(each, each.served, verifier.settings) for each in map(Question.of, rows)]
    faults = [scorer._fault(answer, verifier.settings) for answer in answers]
    scored = iter(verifier.score([answer for answer, fault in zip(answers, faults, strict=True) if not fault]))
    return [
        ScoredAnswer(answer.steps, None, fault) if fault else scorer._checked(next(scored))
        for answer, fault in zip(answers, faults, strict=True)
    ]


def grade(settings, rows):
    questions = list(map(Question.of, rows))
    return Grader(settings).grade(questions, [question.served for question in questions])
