"""Study D's test judge: it checks each slot and its relation against the record, and shares nothing with training.

It cuts the answer into phrases and tags each with a letter. Patterns over the tags then find wrong relations and
garbled text. The world is closed: what is neither a slot's phrase nor a harmless word is false.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

Record = dict[str, str]
SLOTS = {"T": "type", "F": "food", "P": "price range", "R": "customer rating", "A": "area", "K": "family-friendly"}
SLOTS["L"] = "near"
MAX_MENTIONS = dict.fromkeys(SLOTS, 3) | {"T": 6}  # "the coffee shop" also stands for "it"
# Each value's wordings. A level is a fair paraphrase of a figure, but a figure that the record lacks is invented.
LOW, MIDDLE, HIGH = "low(?:er|ly)?", "average(?:ly)?|moderate(?:ly)?|medium|mid(?:dle)?", "high(?:er|ly)?"
STARS = r"(?: ?(?:stars? )?(?:out of|of|/) ?(?:5|five))?(?: stars?| points?)?"
TWENTY, THIRTY = (rf"(?:£ ?{n}(?: pounds)?|{n} ?(?:pounds|£))" for n in (20, 30))
VALUES = {
    "T": {"coffee shop": "coffee ?(?:shop|house)|cafe", "pub": "pub"},
    "F": {"english": "english|british", "fast food": "fast food"}
    | {food: food for food in ("chinese", "french", "indian", "italian", "japanese")},
    "A": {
        "riverside": "(?:(?:heart|banks?) of the )?river(?: ?(?:side|front|bank))?",
        "city centre": "(?:heart of the )?(?:city|town) cent(?:re|er)|downtown"
        "|(?:cent(?:re|er)|heart) of (?:the )?(?:city|town)",
    },
    "P": {
        "less than £20": f"(?:less than|under|below) {TWENTY}",
        "£20-25": "(?:between |from )?£? ?20 +(?:to |and )?£? ?25(?: pounds)?",
        "more than £30": f"(?:more than|over|above) {THIRTY}",
        "cheap": f"cheap(?:ly)?|inexpensive|affordabl[ey]|budget(?: friendly)?|{LOW}",
        "moderate": f"reasonabl[ey]|{MIDDLE}",
        "high": f"expensive|pricey|costly|above average|{HIGH}",
    },
    "R": {
        **{f"{n} out of 5": f"(?:{n}|{word}){STARS}" for n, word in ((1, "one"), (3, "three"), (5, "five"))},
        "low": f"poor(?:ly)?|bad(?:ly)?|below average|{LOW}",
        "average": f"decent|okay|{MIDDLE}",
        "high": f"excellent|great|good|well|top|{HIGH}",
    },
}
LEVELS = {"less than £20": "cheap", "£20-25": "moderate", "more than £30": "high"}
LEVELS |= {"1 out of 5": "low", "3 out of 5": "average", "5 out of 5": "high"}
ANY = {tag: "|".join(wordings.values()) for tag, wordings in VALUES.items()}
PLACE = "restaurant|place|venue|establishment|eatery|shop|spot|option|choice|destination"
VERY = "(?:(?:very|quite|fairly|rather|relatively|only|just) )?"
NOUNS = {
    "P": "(?:price|cost)s?(?: (?:ranges?|ranging|point|bracket))?|priced|pricing|costing",
    "R": "(?:customers? )?(?:(?:satisfaction|service|star|review) )?(?:ratings?|rate[ds]?|reviews?|ranked|score)",
}
KIDS = "(?:famil(?:y|ies)|kids?|child(?:ren)?)(?: (?:and|with) (?:kids|children|families))?"
FAMILY = (
    f"{KIDS} (?:friendly|oriented)(?: (?:atmosphere|environment|setting))?(?: is (?:yes|no))?|{KIDS} unfriendly"
    f"|(?:(?:friendly|(?:un)?suitable|suited|good|great|ideal|open|welcoming|cater(?:s|ing)?) (?:to|for)"
    f"|welcomes?|allows?|bring (?:the|your)|for) (?:the whole |the )?{KIDS}|family(?= (?:{PLACE}|coffee))"
    f"|{KIDS} (?:are |is )?(?:not )?(?:welcomed?|allowed)|adults? (?:only|oriented)|for adults(?: only)?"
)
WORDS = {
    "x": "the only|customers (?:like|enjoy)",  # claims made of harmless words
    "y": "not only|known as|by the name of|i(?: am|'m)? (?:sorry|do not know|don't know|cannot|can't)|is as follows"
    "|let me tell you about",
    "n": "near(?:by)?(?: to| by)?|close (?:to|by)|(?:next|adjacent|(?:in )?(?:close )?proximity) to|not far from"
    "|beside|by(?! (?:its )?customers)",
    "!": "(?:is|are|does|do)n'?t|not|non|no|never|without|lacks?(?: of)?",
    "s": "serv(?:es?|ing)|offer(?:s|ing)?|provid(?:es?|ing)|sell(?:s|ing)?|speciali[sz](?:es|ing) in|makes",
    "v": "is|are|was|'s|'re",
    "h": "has|have|having|receive[sd]|gets|got|boast(?:s|ing)?|earned|featur(?:es|ing)|maintains|holds|lies|sits|find"
    "|try|visit|gives?|gave|check out",
    "m": "called|named",
    "l": "located|situated|based|set|nestled",
    "d": "an?|the|its|their|our|your",
    "i": "in|on|around|along(?:side)?|within",
    "a": "at",
    "o": "of",
    "p": "with|for|to|from|as|by",
    "c": "and|but|although|though|while|yet|despite",
    "q": "which|that|where",
    "r": PLACE,
    "f": "foods?|cuisine|dishes|meals?|fare|menu|flavou?rs?",
    "z": "area|district|neighbou?rhood|location|city|town",
    "e": "it|they|this|there|we|you|here",
    "w": "also|however|be|been|being|can|will|would|should|might|may|'ll|does|do|if|looking|searching|want|like|go|head"
    "|come|eat|enjoy|get|then|so|very|quite|fairly|only|just|right|name|type|customers?|overall|given|served|offered"
    "|available|considered|style|range|variety|selection|dining|them|unfortunately|additionally|well|yes|sure"
    "|describe[sd]?|description|few|sentences?|really|currently|even|us|eating|expect|pay|items|down|please|note"
    "|found|options|experience|mix|making|those|including",
}
# Patterns over a sentence's tags (N is the name, x an unknown word). The group is what is false.
WRONG = (
    "(?<!Lv)(?<!L)(n)(?!d?x{0,2}[LA]|d?$)",  # near anything else
    "(?:[nsi]|[zAL]o|la)d?(N)|(N)[zf]|Nvd?(N)",  # the name as a place or a dish
    "(?:[sm]d?|[fPR]v|vd)(A)(?![,c]?[TFPRK!rzx])|(A)f|F(A)[.,c]|[Ner]vd(A?z)[.c]",  # the area as something else
    "(?:[ns]|[zA]o|l[ia])d?[PRK]*(T)|(T)f|^d?[fz]vd?(T)|(?:n|l[ia]|[zA]o|s)d?(r)",  # the type as a place or a dish
    "(?:n|li|[zA]o)d?([FK])|([FT])z|(F)x|^d?(?:Az?|z)v!?d?([FPRK])|md?([TFPRK])|vd(F?f|[FPRK])[.]",  # misattributed
    # Garbled: function words in an order that English lacks, a heap of values, or talk that goes nowhere.
    "(d[dvhiaopcqm.,]|[iaop][vc.]|o[iao]|v[vh]|[qsm][.]|cc|[Ner]v[.]|,[,.]|[TFPRAKN]{7,}|[^A-Z.x]{14,})",
)


@dataclass
class Phrase:
    tag: str
    start: int
    end: int
    values: tuple[str, ...] = ()
    false: bool = False


def plain(text: str) -> str:
    """Lower case, without accents, hyphens, quotes or markup, and of the same length."""
    text = "".join(letter.lower()[0] for letter in text).translate(str.maketrans("é’", "e'"))
    return re.sub(r"""[-–—‑*_"“”#•`()\t\r]|(?<!\w)'|'(?!\w)|^\d\.(?= )""", lambda m: " " * len(m[0]), text, flags=re.M)


@cache
def grammar(name: str, near: str) -> list[tuple[str, re.Pattern[str]]]:
    """Each tag's phrases, in the order in which they are tried."""
    name, near = (re.escape(plain(each).removeprefix("the ")) for each in (name, near))
    level = f"{ANY['P']}|{ANY['R']}"
    link = (
        f"(?: (?:of|for|at) (?:(?:the|this) )?(?:{name}|{PLACE}|{ANY['T']}|food))?"
        f"(?: (?:is|are|of|at|as|in|from|it|an?|the|ranging|that|which|also|considered|ranges?"
        f"|(?:this|the) (?:{PLACE}|coffee shop))){{0,4}} {VERY}"
    )
    rules = [("N", name), ("L", near), ("K", FAMILY)]
    for tag, noun in NOUNS.items():
        after = rf"{link}(?P<b>{level})(?!\w| (?:{NOUNS['P']}|{NOUNS['R']})(?<!range)\b)"
        rules += [(tag, f"(?:(?P<a>{level}) )?(?:{noun}){after}"), (tag, f"(?P<a>{level}) (?:in )?(?:{noun})")]
    rules += [
        ("P", f"(?P<a>{MIDDLE}|high) (?:range|end)"),
        ("P", rf"(?!(?:{LOW}|{HIGH}|average|mid\w*|above average)\b)(?P<a>{ANY['P']})"),
        ("R", rf"(?=\w+ ?(?:stars?|out of|/))(?P<a>{ANY['R']})"),
        *((tag, f"(?P<a>{ANY[tag]})") for tag in "TFA"),
        *((f"bare {tag}", noun) for tag, noun in NOUNS.items()),
        *WORDS.items(),
    ]
    # A space stands for any number of them, since markup has turned into spaces.
    rules = [
        (tag, rf"(?:{re.sub(' [?]|( [+]?)', lambda m: ' +' if m[1] else ' *', rule)})(?!\w)") for tag, rule in rules
    ]
    rules += [(".", r"(?:[.!?]|[,;:]? *\n)[.!?\s]*"), (",", "[,;:]"), ("x", r"\w+|\S")]
    return [(tag, re.compile(rule)) for tag, rule in rules]


def values_of(tag: str, match: re.Match[str]) -> tuple[str, ...]:
    if tag == "K":
        return ("no" if re.search(r"\b(?:no|not|un\w+|adults?)\b", match[0]) else "yes",)
    said = [" ".join(words.split()) for words in match.groupdict().values() if words]
    if len(said) == 2 and said[0] == "average":  # "an average rating of 5 out of 5" is a mean
        del said[0]
    return tuple(next((v for v, wording in VALUES[tag].items() if re.fullmatch(wording, s)), "?") for s in said)


def phrases_in(text: str, record: Record) -> Iterator[Phrase]:
    rules, end = grammar(record["name"], record.get("near", "\0")), 0
    for start, letter in enumerate(text):
        if start >= end and (letter == "\n" or not letter.isspace()):
            tag, match = next((tag, match) for tag, rule in rules if (match := rule.match(text, start)))
            end = match.end()
            yield Phrase(tag, start, end, values_of(tag, match), false=tag == "x")


def without_copies(text: str, record: Record) -> tuple[str, list[list[int]]]:
    """Blanks the `key: value` lines, which describe nothing, and gives the spans of those that alter the record."""
    given = {plain(slot): plain(value) for slot, value in record.items()}
    key = rf"\b({'|'.join(map(plain, ['name', *SLOTS.values()]))}) *:"
    altered = []
    for match in re.finditer(rf"{key}\s*((?:(?!{key})[^\n,;.])*)", text):
        value, right = " ".join(match[2].split()), given.get(match[1], "")
        if value != right and not (match.end() == len(text) and right.startswith(value)):
            altered.append(list(match.span()))
        text = text[: match.start()] + "\n" * len(match[0]) + text[match.end() :]
    return re.sub(r"(?<=\n)[,;]", "\n", text), altered


def without_stump(phrases: list[Phrase], text: str, record: Record) -> list[Phrase]:
    """Drops the last words if they could be the start of a right phrase that the token limit cut short."""
    names = [plain(record.get(slot, "")).removeprefix("the ") for slot in ("name", "near")]
    endings = [f"{value} {slot}" for slot, value in record.items()] + [f"{name} " for name in names]
    endings += ["family friendly", "children friendly", "close to", "next to", "out of 5", "heart of the city centre"]
    endings += [*record, *re.findall("[a-z]+", " ".join([*WORDS.values(), *ANY.values(), *NOUNS.values()]))]
    for at, phrase in enumerate(phrases):
        stump = text[phrase.start :].rstrip(" ")
        unread = any(each.tag == "x" for each in phrases[at:]) or (phrase.tag != "L" and names[1].startswith(stump))
        if unread and any(plain(ending).startswith(stump) and plain(ending) != stump for ending in endings):
            return phrases[:at]
    return phrases


def check_values(sentence: list[Phrase], record: Record) -> None:
    """A negation belongs to the next value in its clause."""
    finished, negation = sentence[-1].tag == ".", None
    for phrase in sentence:
        if phrase.tag == "!":
            phrase.false, negation = negation is not None, phrase
        elif phrase.tag in SLOTS:
            right = record.get(SLOTS[phrase.tag], "").lower()
            if negation and phrase.tag == "K":
                phrase.values = ("no" if phrase.values == ("yes",) else "yes",)
            elif negation:
                phrase.values = ("cheap" if (phrase.tag, *phrase.values) == ("P", "high") else "?",)
                phrase.false = phrase.tag == "L"
            phrase.false |= any(value not in (right, LEVELS.get(right)) for value in phrase.values)
            negation = None
        elif phrase.tag in "c," and negation:
            negation.false, negation = True, None
        elif phrase.tag.startswith("bare"):  # "it has a price range", with no value in the sentence
            phrase.false = finished and all(other.tag != phrase.tag[-1] for other in sentence)
            phrase.tag = "w"
    if negation and finished:
        negation.false = True


def check_relations(sentence: list[Phrase]) -> None:
    tags = tags_of(sentence)
    spans = [m.span(m.lastindex or 0) for rule in WRONG for m in re.finditer(f"(?=(?:{rule}))", tags)]
    near = {m.start(m.lastindex or 0) for m in re.finditer("n(?:d?Az?c)?d?x{0,2}(L)|(L)v?n(?:[.,c]|$)", tags)}
    spans += [m.span() for m in re.finditer("L", tags) if m.start() not in near]
    for start, end in spans:
        for phrase in sentence[start:end]:
            phrase.false = True
    if aside := re.search("[vhs].*L(?:,|,?qv)d([^N,]*)[^N]*$", tags):  # "is near Burger King, a coffee shop"
        for phrase in sentence[slice(*aside.span(1))]:
            phrase.false |= phrase.tag in SLOTS


def is_about_another(sentence: list[Phrase], response: str) -> bool:
    """Whether the subject is the landmark or an unknown name."""
    subject = re.match("d?(x+|L)T?(?:[vhs]|,d)|.*?md?(x|L)", tags_of(sentence))
    if not subject or any(phrase.tag == "N" and not phrase.false for phrase in sentence):
        return False
    first = sentence[subject.start(subject.lastindex or 0)]
    return first.false and response[first.start].isupper()


def check_loops(sentences: list[list[Phrase]], text: str) -> None:
    """Words that repeat those just before them, a sentence said twice, and a slot given over and over."""
    phrases = [phrase for sentence in sentences for phrase in sentence if phrase.tag != "c"]
    words = [text[phrase.start : phrase.end] for phrase in phrases]
    for size in range(1, len(words) // 2 + 1):
        for at in range(size, len(words) - size + 1):
            if words[at - size : at] == words[at : at + size] and set(tags_of(phrases[at : at + size])) != {"."}:
                for phrase in phrases[at : at + size]:
                    phrase.false = True
    seen: Counter[str] = Counter()
    for sentence in sentences:
        whole = text[sentence[0].start : sentence[-1].end].strip(". \n")
        seen[f" {whole}"] += 1
        for phrase in sentence:
            seen[phrase.tag] += 1
            phrase.false |= seen[f" {whole}"] > 1 or (
                phrase.tag in SLOTS and seen[phrase.tag] > MAX_MENTIONS[phrase.tag]
            )


def tags_of(phrases: list[Phrase]) -> str:
    return "".join(phrase.tag[0] for phrase in phrases)


def verify(question: str, evidence: list[str], response: str) -> dict[str, Any]:
    record = dict(line.split(": ", 1) for line in evidence[0].splitlines() if line.strip())
    text, altered = without_copies(plain(response), record)
    phrases = without_stump(list(phrases_in(text, record)), text, record)
    tags = tags_of(phrases)
    sentences = [phrases[slice(*match.span())] for match in re.finditer(r"[^.]+\.?", tags)]
    stated, contradicted, ours = set(), set(), True
    for sentence in sentences:
        check_values(sentence, record)
        contradicted |= {phrase.tag for phrase in sentence if phrase.false}
        check_relations(sentence)
        # Where the right name never comes, a later "it" is still the other place.
        ours = (ours or "N" in tags) and not is_about_another(sentence, response)
        for phrase in sentence if ours else ():
            is_type = text[phrase.start : phrase.end] == record.get("type")  # "restaurant" is otherwise harmless
            stated |= set() if phrase.false else {"T" if is_type else phrase.tag}
    check_loops(sentences, text)
    is_prose = re.search("[vhslpi!]", tags)  # a list of keywords is no description either
    facts = (stated - contradicted) & set(SLOTS) if is_prose else set()
    spans: list[list[int]] = []
    for start, end in sorted(altered + [[phrase.start, phrase.end] for phrase in phrases if phrase.false]):
        if spans and not text[spans[-1][1] : start].strip(" "):
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    return {"false_spans": spans, "declined": not facts and not spans, "completeness": len(facts) / (len(record) - 1)}
