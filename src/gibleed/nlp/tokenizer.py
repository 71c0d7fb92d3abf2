"""Splitting a note into tokens: findings, cues, punctuation and unknown words. Backtracking is always bounded."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gibleed.nlp.lexicon import FindingTerm, LexiconEntry, SenseRule, load_lexicon

_HAN = "\u4e00-\u9fff"
_PUNCTUATION_TRANSLATION = str.maketrans("‐‑–—−’", "-----'", "\u200b\ufeff\u00ad")
_SPACES = re.compile(r"[^\S\n]++")
_LINE_ENDS = re.compile(r" ?\n ?")
# A long line that continues in lower case was wrapped, not ended.
_WRAPPED_LINE_END = re.compile(r"(?<=[^\n]{55}[A-Za-z,])\n(?=[a-z])")
_HYPHEN = re.compile(r"(?<=[a-z0-9β])-(?=[a-z])(?!ve\b)")
_OTHER_WORD = re.compile(rf"[{_HAN}]{{1,2}}|[^\W\d_{_HAN}]++")

_NUMBER_WORDS = {
    **dict(
        zip(("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"), range(1, 11), strict=True)
    ),
    **dict(zip("一二三四五六七八九十", range(1, 11), strict=True)),
    "a": 1,
    "few": 3,
    "several": 3,
    "many": 10,
    "两": 2,
    "半": 0.5,
    "数": 3,
    "几": 3,
    "多": 3,
}
_UNIT_DAYS = {"h": 1 / 24, "d": 1, "w": 7, "m": 30, "y": 365, "/7": 1, "/52": 7, "/12": 30} | {
    "小时": 1 / 24, "天": 1, "日": 1, "周": 7, "星期": 7, "月": 30, "年": 365,
}  # fmt: skip
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# A time of day or a full date comes first, so that it is not parsed as a past year. The pattern is slow to compile,
# so `re` compiles it on first use.
_SIGNS = rf"""
    (?<![a-z](?=[a-z]))(?:  # No sign starts inside a word, and most offsets are inside one.
    (?P<filler>(?:\d{{1,2}}(?:st|nd|rd|th)?[ ]{_MONTH}|{_MONTH}[ ]\d{{1,2}},?
        |\bat|@|\bsince|\bfrom)[ ]?\d{{4}}\b)
    |(?P<year>(?<![\d./])(?:19[5-9]|20[0-4])\d(?:年(?!\d)|(?=[ ]?(?:[,.;)\n]|$)))|(?<=\bin[ ])(?:19|20)\d\d\b)
    |(?P<span>(?<![a-z\d])(?:x[ ]?|\d[ ]or[ ])?(?P<count>\d{{1,3}}(?:\.\d)?|{"|".join(_NUMBER_WORDS)})[ ]?[余多+]?个?
        (?P<unit>(?:hours?|hrs?|days?|weeks?|wks?|months?|mths?|years?|yrs?|(?<=\d)[hd])(?![a-z]|[ ]old)
            |/(?:7|52|12)(?![\d/])|小时|天|日|周|星期|月(?!\d)|年)
        [余多]?
        (?P<ago>[ ](?:ago|back|earlier|previously|(?:before|prior)(?![ ](?:that|this|and)))\b|前)?)
    |(?P<amount>(?<![a-z])x[ ]?\d{{1,2}}|(?<![\d.])(?:\d[ ]or[ ])?\d{{1,4}}[ ]?(?:x\b|mg|ml|episodes?|times|次)
        |\b(?:(?:once[ ]or[ ])?twice
            |(?:one|two|three|four|several|multiple)[ ](?:episodes?|times)|daily|od|bd|bid)\b|[一两数多]次)
    |(?P<sign>\([ ]?-[ ]?\)|(?<=:)[ ]?(?:n|0|-|否)(?=[ ]?(?:[,;。\n]|\.(?!\d)|$))|(?<=[a-z{_HAN}])-(?=[,.;。]|$))
    |(?P<age>(?<![\d.])\d{{2}}[ ]?(?:y/?o[ ]?[mf]?|[mf])\b)
    |(?P<yes>\([ ]?\+{{1,3}}[ ]?\))
    |(?P<plus>\+|\[x\]|[☑☒✓√])
    |(?P<minus>(?<=[,;][ ])-(?=[a-z])(?!ve\b))
    |(?P<dash>[ ]-[ ])
    |(?P<colon>[:=]|\?(?=[ ]?(?:yes|no|nil|none|denied|denies|否|无|没有)[ ]?(?:[,.;。\n]|$)))
    |(?P<doubt>\[[ ]\]|(?<![a-z][ ])\[\](?=[ ]?\w)|[☐□]|(?<![a-z{_HAN})])\?{{1,3}}(?=[ ]?[a-z{_HAN}]))
    |(?P<question>\?)
    |(?P<line>\n)
    |(?P<stop>[。!]|(?<!\bdr)(?<!\bvs)(?<!\be\.g)(?<!\be)\.(?!\d))
    |(?P<semicolon>;)
    |(?P<comma>,|(?<=[{_HAN}])[ ](?=[{_HAN}]))
    |(?P<enumeration>[、/])
    |(?P<open>\()
    |(?P<close>\))
    )
    """
# The roles that a group of `_SIGNS` has in addition to the group's name.
_SIGN_ROLES = {
    "enumeration": ("and",),
    "dash": ("colon",),
    "minus": ("not",),
    "age": ("person",),
    "yes": ("yes_after",),
}
_LONG_AGO_DAYS = 365


class Token(NamedTuple):
    """A span of the normalised note, with the fields of its `LexiconEntry`."""

    start: int
    end: int
    # Empty, like `terms`, for a word that the lexicon does not know.
    roles: frozenset[str] | set[str] = frozenset()
    terms: tuple[FindingTerm, ...] = ()
    heading: str = ""
    days: float = 0
    sense_rules: tuple[SenseRule, ...] = ()

    @property
    def is_unknown(self) -> bool:
        return not (self.roles or self.terms)

    def has_role(self, *roles: str) -> bool:
        """Return whether the token has any of `roles`."""
        return not self.roles.isdisjoint(roles)


def normalize_note(note: str) -> str:
    """Normalise the spaces, line ends and full-width characters of `note`. Token offsets refer to the result."""
    text = "\n".join(
        unicodedata.normalize("NFKC", note.replace("_x000D_", "")).translate(_PUNCTUATION_TRANSLATION).splitlines()
    )
    return _WRAPPED_LINE_END.sub(" ", _LINE_ENDS.sub("\n", _SPACES.sub(" ", text))).strip()


def fold_text(text: str) -> str:
    """Return `text` in the lexicon's spelling, with every character at its original offset."""
    # Only "İ" becomes longer in lower case, which would shift every later offset.
    return _HYPHEN.sub(" ", text.replace("İ", "I").lower().translate(load_lexicon().simplified))


def tokenize(folded_text: str) -> list[Token]:
    """Tokenise the result of `fold_text`. Among overlapping matches, the first and then the longest is used."""
    longest_matches: dict[int, tuple[int, LexiconEntry]] = {}
    for start, end, entry in _find_matches(folded_text):
        longest_end, longest_entry = longest_matches.get(start, (0, entry))
        if end > longest_end:
            longest_matches[start] = end, entry
        elif end == longest_end and entry.terms:
            # A pattern can match the same words as a phrase of another finding.
            longest_matches[start] = end, replace(longest_entry, terms=longest_entry.terms + entry.terms)
    tokens = list[Token]()
    offset = 0
    for start in sorted(longest_matches):
        if start < offset:
            continue
        end, entry = longest_matches[start]
        tokens += (Token(*word.span()) for word in _OTHER_WORD.finditer(folded_text, offset, start))
        tokens.append(Token(start, end, entry.roles, entry.terms, entry.heading, entry.days, entry.sense_rules))
        offset = end
    return tokens + [Token(*word.span()) for word in _OTHER_WORD.finditer(folded_text, offset)]


def _find_matches(text: str) -> Iterator[tuple[int, int, LexiconEntry]]:
    """Yield the start, end and entry of every lexicon phrase, lexicon pattern and sign in `text`."""
    for last_offset, (length, entry) in load_lexicon().automaton.iter(text):
        start = last_offset + 1 - length
        end = last_offset + 1
        if not (_is_inside_word(text, start) or _is_inside_word(text, end)):
            yield start, end, entry
    for pattern, entry in load_lexicon().patterns:
        for match in pattern.finditer(text):
            yield match.start(), match.end(), entry
    for match in re.finditer(_SIGNS, text, re.VERBOSE):
        yield match.start(), match.end(), _build_sign_entry(match)


def _is_inside_word(text: str, offset: int) -> bool:
    """Return whether `offset` is between two Latin letters or two digits. Chinese text has no word boundaries."""
    pair = text[offset - 1 : offset + 1] if offset else ""
    return len(pair) == 2 and pair.isascii() and (pair.isalpha() or pair.isdigit())


def _build_sign_entry(match: re.Match[str]) -> LexiconEntry:
    if match["year"]:
        return LexiconEntry(roles={"ago", "year"}, days=_LONG_AGO_DAYS)
    if match["span"]:
        count = _NUMBER_WORDS.get(match["count"]) or float(match["count"])
        unit_days = _UNIT_DAYS.get(match["unit"]) or _UNIT_DAYS[match["unit"][0]]
        return LexiconEntry(roles={"ago" if match["ago"] else "duration"}, days=count * unit_days)
    return _get_punctuation_entry(match.lastgroup)


@cache
def _get_punctuation_entry(role: str) -> LexiconEntry:
    return LexiconEntry(roles={role, *_SIGN_ROLES.get(role, ())})
