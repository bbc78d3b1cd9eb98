"""What words alone can tell of two answers: that they are certainly the same, certainly differ, or neither."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from fractions import Fraction

Term = str | Fraction  # a word, a sign, a character of a script without spaces, or a number's value

LONG_ANSWER_WORDS = 60
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(
    rf"(?P<number>(?:(?<![^\W{_UNSPACED}])-)?(?:\d+(?:[.,/:]\d+)*|(?<![\w.])\.\d+))(?:(?:st|nd|rd|th)\b)?"
    r"|\b(?:[a-z]{1,2}|rh)(?:\+{1,2}|[#-])(?!\w)"  # C++, O-
    rf"|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|\S"
)
_ACCENT = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_ONES = "zero one two three four five six seven eight nine ten eleven twelve"
_TEENS = "thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMBERS = {word: value for value, word in enumerate(f"{_ONES} {_TEENS}".split())}
_NUMBERS |= {word: 10 * value for value, word in enumerate(_TENS, 2)}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"万": 10**4, "亿": 10**8, "億": 10**8}
_SIGNS = {"dollar": "$", "dollars": "$", "usd": "$", "euro": "€", "euros": "€", "eur": "€", "gbp": "£"}
_SIGNS |= {"percent": "%", "&": "and"}
_ARTICLES = {"a", "an", "the"}
_LINKS = {"it", "s", "is", "are", "was", "were", "has", "have", "in", "on", "at", "of", "answer"}
_DENIALS = {"no", "not", "t", "never", "nicht", "kein", "keine", "pas", "non", "не", "不", "没", "な"}
_MOST_SWAPS = 10  # so that a table of numbers takes linear time
_YES_OR_NO = re.compile(r"\W{0,3}(yes|no) ?(?:[,.!;:–—]|- |$)", re.IGNORECASE)


def terms(text: str) -> list[Term]:
    """Without case, accents, articles and punctuation. "$5.00" and "five dollars" are both `[5, "$"]`."""
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞²³])", " ", re.sub(r"(?<=\w )A\b", "A,", text))  # "vitamin A" is no article
    text = _ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold())).replace("−", "-").replace("⁄", "/")
    found: list[Term] = []
    for match in _TERM.finditer(text := unicodedata.normalize("NFC", text)):
        word, last = _SIGNS.get(match[0], match[0]), found[-1] if found else None
        if match["number"]:
            found.append(_value(match["number"]))
        elif word in _NUMBERS:
            before = text[max(match.start() - 8, 0) : match.start()].strip(" -")
            if 0 < _NUMBERS[word] < 10 and before.endswith(_TENS) and isinstance(last, Fraction):
                found[-1] = last + _NUMBERS[word]
            else:
                found.append(Fraction(_NUMBERS[word]))
        elif word in _SCALES and isinstance(last, Fraction):
            found[-1] = last * _SCALES[word]
        elif word in _ARTICLES and re.match(r" \w", text[match.end() : match.end() + 2]):
            continue
        elif word in "%#*" or len(word) > 1 or unicodedata.category(word)[0] not in "PC":
            found.append(word)
    for place in reversed(range(len(found) - 1)):
        if (_class(found[place]), _class(found[place + 1])) == ("currency", "number"):
            found[place : place + 2] = found[place + 1], found[place]
    return found


def _value(number: str) -> Term:
    """Its own text where it is a date or a time, or could be read in two ways, as 1.000 and the version 3.10 can."""
    plain = number.removesuffix(":00")
    plain = plain.replace(",", "" if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", plain) else ".")
    try:
        is_unclear = len(number) > 40 or re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}|0\d\d+|\d+\.0*[1-9]\d*0", number)
        return number if is_unclear else Fraction(plain)
    except (ValueError, ZeroDivisionError):
        return number


def _class(term: Term) -> str | None:
    """Two different terms of one class never mean the same."""
    if isinstance(term, Fraction):
        return "number"
    if unicodedata.category(term[0]) == "Sc":
        return "currency"
    return "letter" if re.fullmatch(r"[a-z]|[a-z]{1,2}[+#-]+", term) else None


def certainly_gives(question: str, claim: str, right: str) -> bool | None:
    """None where it takes more than words to tell."""
    asked, said, wanted = terms(question), terms(claim), terms(right)
    if not (said and wanted):
        return claim.strip(" .") == right.strip(" .")
    if said == wanted:
        return True
    if (ours := yes_or_no(claim)) and (theirs := yes_or_no(right)) and (ours != theirs or len(said) == 1):
        return ours == theirs
    if (start := find(wanted, said)) is not None:
        is_a_choice = find(wanted, asked) is not None
        return None if is_a_choice or not _repeats(said[:start] + said[start + len(wanted) :], asked) else True
    # One number, currency or letter is swapped. A bare "14" may be "two weeks": it takes no new unit.
    for place, term in enumerate(wanted):
        if _class(term) and term not in said:
            swapped = [other for other in dict.fromkeys(said) if _class(other) == _class(term)]
            for other in swapped[:_MOST_SWAPS]:
                start = find([*wanted[:place], other, *wanted[place + 1 :]], said)
                if start is not None and (len(wanted) > 1 or _repeats(said[:start] + said[start + 1 :], asked)):
                    return False
    return None


def yes_or_no(text: str) -> str | None:
    """The word that it opens with, unless that only begins a phrase, as in "No fee applies"."""
    found = _YES_OR_NO.match(text)
    return found[1].casefold() if found else None


def find(run: list[Term], within: list[Term]) -> int | None:
    starts = (start for start, term in enumerate(within) if term == run[0])
    return next((start for start in starts if within[start : start + len(run)] == run), None)


def length(words: Iterable[Term]) -> float:
    """In words. Where a script has no spaces, two characters make one."""
    return sum(0.5 if re.match(f"[{_UNSPACED}]", str(term)) else 1 for term in words)


def is_long(text: str) -> bool:
    """Too long to be one answer to one question."""
    return length(terms(text)) > LONG_ANSWER_WORDS


def specifics(text: str) -> set[Term]:
    """Its numbers and names."""
    names = (word for word in re.findall(r"(?<=[\w,] )\w+", text) if word[0].isupper())
    return {*terms(" ".join(names)), *(term for term in terms(text) if str(term)[-1].isdigit())}


def is_latin(text: str) -> bool:
    """Whether most of its words are in the Latin script."""
    words = [term for term in terms(text[:2000]) if isinstance(term, str) and term.isalpha()]
    return sum(unicodedata.name(word[0], "").startswith("LATIN") for word in words) >= 0.7 * len(words)


def _repeats(around: Iterable[Term], asked: Sequence[Term]) -> bool:
    """In the question's order: "Boris beat Anna" does not answer "Who beat Boris?"."""
    left = iter(asked)
    return all(term in _LINKS or (term not in _DENIALS and term in left) for term in around)
