"""Parsing typed findings of an upper endoscopy, such as "DU + gastritis" or "NAD", into Rockall's diagnosis.

Every word of a cell must be understood, since an unknown one may name a cancer. All text is in the form of
`normalize_cell`.
"""

import re
from typing import Literal, NamedTuple

from gibleed.io.parsers.remarks import MAX_ANNOTATED_CELL_LENGTH

_TermKind = Literal["cancer", "lesion", "mass", "tear", "normal", "no_lesion", "sign", "incidental", "filler"]

_UPPER_SITE = (
    r"gastric|stomach|o?esophag(?:us|eal)|oes|oeso|duoden(?:um|al)|antr(?:um|al)|(?:pre-?)?pylor(?:us|ic)|fund(?:us|al)"
    r"|cardia|goj|gej|ogj|gastro-?o?esophageal|junction(?:al)?|bulb(?:ar)?|d[1-4]|incisura|body|corpus|upper gi|ugi"
)
# In order of precedence: the first that matches at a position is used.
_TERMS: dict[_TermKind, str] = {
    "no_lesion": (
        r"no (?:lesions?|cause|(?:bleeding )?source(?: of bleeding)?|pathology)(?: found| seen| identified)?"
        r"|未见(?:明显)?(?:病变|病灶|出血灶)"
    ),
    "normal": (
        r"nad|normal|unremarkable|wnl|(?:no|nothing|nil) abnormal(?:ity|ities)?(?: detected| found| seen)?"
        r"|未见(?:明显)?异常|无异常|正常"
    ),
    "tear": r"mwt|(?:mallory[- ]?weiss?|m-?w)(?: tears?| syndrome)?|(?:食管)?贲门黏膜撕裂(?:综合征|症)?",
    "cancer": (
        r"ca|cancers?|(?:adeno)?carcinoma|adenoca|scc|malignan(?:cy|t)|lymphoma|linitis plastica"
        r"|恶性肿瘤|[腺鳞]?癌|淋巴瘤"
    ),
    # These may be benign or malignant.
    "mass": r"mass|tumou?r|gist|neoplasm|lesion|stricture|肿瘤|肿物|占位|间质瘤",
    "lesion": (
        r"dus?|gus?|pud?|ulcers?|ulcerations?|(?:o?esophag|gastr|duoden|gastroduoden)itis|erosions?|varices|varix"
        r"|variceal|ov|gov[12]?|igv[12]?|phg|portal (?:hypertensive )?gastropathy|gastropathy|gave|watermelon stomach"
        r"|dieulafoy(?:'?s)?(?: lesion)?|cameron(?:'?s)?(?: lesions?)?|angiodysplasias?"
        r"|(?:angio|tel?angi)ectasias?|avms?"
        r"|溃疡|糜烂|静脉曲张|(?:食管|胃|十二指肠|球)炎|门(?:静)?脉高压性胃病|血管畸形|杜氏病"
    ),
    # Stigmata, which are another item of the score.
    "sign": (
        r"(?:forrest ?)?(?:i{1,2}|[12]) ?[abc]|forrest ?(?:iii|3)|bleed(?:ing)?|blood|oozing|spurting|clots?|vessel"
        r"|stigmata|srh|red (?:signs?|spots?|wale)|活动性出血|出血"
    ),
    # These cause no bleeding, and a clinician may or may not count them as a diagnosis.
    "incidental": r"hiat(?:us|al) hernia|hh|barrett'?s?|polyps?|candida|息肉|(?:食管)?裂孔疝",
    "filler": (
        rf"{_UPPER_SITE}|la[- ]?(?:grade )?[a-d]|(?:grade|gr|g) ?(?:[1-4a-d]|iv|i{{1,3}})|x ?\d|\d+(?:\.\d)? ?[cm]m|\d"
        r"|peptic|erosive|ha?emorrhagic|reflux|mild|moderate|severe|small|large|tiny|multiple|single|two|acute|chronic"
        r"|benign|healing|superficial|deep|anterior|posterior|distal|lower|lesser|greater|curve|wall|clean[- ]based?"
        r"|active(?:ly)?|adherent|visible|fresh|altered|non-?bleeding|ogd|egd|gastroscopy|endoscopy|otherwise|only|seen"
        r"|found|evidence|signs?|in|of|at|the|an?|十二指肠|食[管道]|胃[底体窦角]?|贲门|幽门|球部?|复合性|消化性|反流性|急性|慢性"
        r"|(?:非?萎缩|浅表|多发)性?|[轻中重]度|性"
    ),
}
_MODIFIERS = {
    "negation": r"no|not|nil|without|未见|无",
    "uncertainty": (
        r"\?+|poss(?:ible|ibly)?|prob(?:able|ably)?|likely|query|suspected|suspicious"
        r"|可疑|疑似?|考虑|可能|待排"
    ),
    # Terms that these join are each uncertain.
    "alternative": r"or|nor|/|或",
    "separator": r"[+,;&、.:()。-]|and|with|but|plus|合并|伴有?|并|及|和",
}
# Latin terms end at a word boundary. Chinese has none.
_BOUNDARY = r"(?:(?![a-z0-9])|(?<![a-z0-9]))"
# Slow to compile, so `re` compiles it on first use.
_TOKEN = (
    " ?(?:" + "|".join(f"(?P<{kind}>(?:{pattern}){_BOUNDARY})" for kind, pattern in (_TERMS | _MODIFIERS).items()) + ")"
)
_SITE = re.compile(rf"\b(?:{_UPPER_SITE})\b|十二指肠|食[管道]|胃|贲门")


class Findings(NamedTuple):
    """What one cell says. `level_index` indexes the levels of `rockall_diagnosis`, and is None if it is uncertain."""

    level_index: int | None
    # Whether the whole examination is stated to be normal, which excludes stigmata too.
    is_normal: bool = False


def parse_findings(word: str) -> Findings | None:
    """Return the highest Rockall diagnosis in `word`, or None if any part of it is not understood."""
    if not (clauses := _split_clauses(word)):
        return None
    certain_kinds = set[str]()
    uncertain_kinds = set[str]()
    follows_negation = False
    for clause in clauses:
        kinds = [kind for kind, _ in clause]
        if "negation" in kinds:
            # It applies to the terms after it. "Malignancy not seen" has none there.
            if not set(kinds[kinds.index("negation") :]) & (_TERMS.keys() - {"filler"}):
                return None
            if {"normal", "uncertainty"} & set(kinds[kinds.index("negation") :]):
                return None
            kinds = kinds[: kinds.index("negation")]
        if "normal" in kinds and _SITE.search(" ".join(text for _, text in clause)):
            # One normal organ says nothing of the others.
            kinds = [kind for kind in kinds if kind != "normal"]
        if kinds and set(kinds) <= {"uncertainty", "filler"} and "uncertainty" in kinds:
            # "Gastric Ca, suspected".
            uncertain_kinds |= certain_kinds
            certain_kinds = set()
        # In "no ulcer, varices", the negation may continue.
        is_uncertain = "uncertainty" in kinds or "alternative" in kinds or follows_negation
        (uncertain_kinds if is_uncertain else certain_kinds).update(kinds)
        follows_negation |= any(kind == "negation" for kind, _ in clause)
    return _classify_findings(certain_kinds, uncertain_kinds)


def _split_clauses(word: str) -> list[list[tuple[str, str]]] | None:
    """Return the kind and text of each term, grouped by clause, or None if a word is not a term."""
    if len(word) > MAX_ANNOTATED_CELL_LENGTH:
        return None
    clauses: list[list[tuple[str, str]]] = [[]]
    position = 0
    while position < len(word):
        if not (match := re.compile(_TOKEN).match(word, position)):
            return None
        position = match.end()
        if match.lastgroup == "separator":
            clauses.append([])
        else:
            clauses[-1].append((str(match.lastgroup), match[0].strip()))
    return [clause for clause in clauses if clause]


def _classify_findings(certain_kinds: set[str], uncertain_kinds: set[str]) -> Findings:
    kinds = (certain_kinds | uncertain_kinds) & (_TERMS.keys() - {"filler"})
    if "cancer" in certain_kinds:
        return Findings(2)
    if kinds & {"cancer", "mass"}:
        return Findings(None)
    if "lesion" in certain_kinds:
        return Findings(1)
    if "tear" in certain_kinds and "lesion" not in kinds:
        return Findings(0)
    if kinds and kinds <= certain_kinds & {"normal", "no_lesion"}:
        return Findings(0, is_normal="normal" in kinds)
    return Findings(None)
