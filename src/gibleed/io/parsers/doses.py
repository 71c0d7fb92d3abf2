"""Parsing amounts of blood products as clinicians write them: "2 units PRBC", "x2", "FFP 500 mL", "two bags"."""

import re
from typing import NamedTuple

from gibleed.clinical.units import MAX_MEDIAN_DOSE_UNITS, find_dose_unit, is_millilitres
from gibleed.io.parsers.remarks import MAX_ANNOTATED_CELL_LENGTH

_PRODUCT_NAMES = {
    "red_cells": (
        r"p?rbcs?|prcs?|rccs?|packed (?:red )?(?:blood )?cells|red (?:blood )?cells?|blood"
        r"|(?:去白(?:细胞)?|少白(?:细胞)?|洗涤|浓缩|辐照)?(?:悬浮红细胞|红细胞(?:悬液)?|悬红|红悬液?)|浓红"
    ),
    "plasma": r"ffp|(?:fresh frozen )?plasma|octaplas|(?:新鲜|普通|病毒灭活)?(?:冰冻)?血浆",
    "platelets": r"plts?|platelets?|(?:单采|机采|浓缩)?血小板",
    "cryoprecipitate": r"cryo(?:precipitate)?|冷沉淀(?:凝血因子)?",
}
# The names under which a dose is parsed. "dose" is any product.
DOSE_NAMES = ("dose", *_PRODUCT_NAMES)
CELL_DOSE_UNITS = ("unit", "mL", "bag", "pool")
_NUMERALS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_NUMBER_WORDS = {word: str(number) for number, word in enumerate(_NUMERALS)}
_AMOUNT = (
    rf"(?P<times_before>[x×] ?)?(?P<number>[<>≥≤]?=? ?\d[\d.,]*\+?|{'|'.join(_NUMBER_WORDS)})(?P<times_after> ?[x×])?"
    r" ?个?(?P<unit>units?|i?u|单位|mls?|cc|毫升|bags?|packs?|袋|pools?|atds?|治疗量)?"
)
# Slow to compile, so `re` compiles each on first use.
_DOSE_PATTERNS = {
    name: (
        rf"(?:(?:yes|y|transfused|given)\b[ ,:(-]*)?(?:(?:{products}):? ?)?{_AMOUNT}"
        rf"(?: ?(?:of )?(?:{products})(?: units?)?)?(?: transfused| given)?\)?"
    )
    for name, products in {"dose": "|".join(_PRODUCT_NAMES.values()), **_PRODUCT_NAMES}.items()
}
_PRODUCT = "|".join(f"(?P<{name}>{names})" for name, names in _PRODUCT_NAMES.items())
_PRODUCT_SEPARATOR = re.compile(r" ?(?:[+;、&/及和]|,(?!\d)|(?<!\d),|\band\b|\bplus\b) ?")
# Within one list, the product is always before its amount or always after it.
_PRODUCT_ORDERS = (
    re.compile(rf" ?(?:输注?)?(?:{_PRODUCT})[:=]? ?\(?{_AMOUNT}\)?(?![a-z\d])"),
    re.compile(rf" ?(?:输注?)?{_AMOUNT} ?(?:of )?(?:{_PRODUCT})(?![a-z])"),
)
_PRODUCT_WITHOUT_AMOUNT = re.compile(rf"(?P<negation>(?:no|nil|未输注?|无) ?)?(?:{_PRODUCT})")
_REFUSAL = re.compile(r"(?:0|nil|none|no)[ ,(-]+(?:declined|refused|jw|not required|not needed)\)?")
_CONTAINERS = {"bag": "bag", "pack": "bag", "袋": "bag", "pool": "pool", "atd": "pool", "治疗量": "pool"}
# A Chinese bag holds one or two units, and a pool holds several Chinese or American units.
_INCOMPATIBLE_UNITS = {"bag": ("Chinese unit", "mL"), "pool": ("Chinese unit", "US unit", "mL")}


class ProductAmount(NamedTuple):
    """One product in a cell. `digits` is "" if no amount is stated, and `unit` is one of CELL_DOSE_UNITS or ""."""

    product: str
    digits: str
    unit: str


def split_dose(word: str, name: str) -> tuple[str, str] | None:
    """Return the number and the unit (of CELL_DOSE_UNITS, or "") in `word`, if it is an amount of `name`."""
    if _REFUSAL.fullmatch(word):
        return "0", ""
    match = re.fullmatch(_DOSE_PATTERNS[name], word)
    return _get_amount(match) if match else None


def split_products(word: str) -> list[ProductAmount] | None:
    """Return each product in a cell such as "悬红2u+血浆400ml", or None if any part is not a named product."""
    if len(word) > MAX_ANNOTATED_CELL_LENGTH:
        return None
    amounts = []
    for part in _PRODUCT_SEPARATOR.split(word):
        if match := _PRODUCT_WITHOUT_AMOUNT.fullmatch(part):
            amounts.append(ProductAmount(_get_product(match), "0" if match["negation"] else "", ""))
            continue
        for pattern in _PRODUCT_ORDERS:
            matches = list(pattern.finditer(part))
            if matches and "".join(match[0] for match in matches) == part:
                amounts += [ProductAmount(_get_product(match), *_get_amount(match)) for match in matches]
                break
        else:
            return None
    return amounts


def select_product(word: str, name: str, column_unit: str) -> str | None:
    """Return the amount of the product `name` in a cell of several, as a cell of that product alone would give it.

    The result is "none" if only other products are named, and None if the amount is not certain.
    """
    if (amounts := split_products(word)) is None:
        return None
    amounts = [amount for amount in amounts if amount.product == name and amount.digits != "0"]
    if not amounts:
        return "none"
    units = {amount.unit for amount in amounts}
    digits = amounts[0].digits
    if len(units) > 1 or not digits:
        return None
    unit = units.pop()
    if len(amounts) > 1 or not unit:
        if not all(re.fullmatch(r"\d+(?:\.\d\d?)?", amount.digits) for amount in amounts):
            return None
        total = sum(float(amount.digits) for amount in amounts)
        # Products in one cell differ in their units, so a bare number must be plausible in the column's unit.
        if not unit and (total > MAX_MEDIAN_DOSE_UNITS) != is_millilitres(column_unit):
            return None
        digits = f"{total:.15g}"
    return f"{digits} {unit}".rstrip()


def _get_product(match: re.Match[str]) -> str:
    return next(name for name in _PRODUCT_NAMES if match[name])


def _get_amount(match: re.Match[str]) -> tuple[str, str]:
    unit_text = (match["unit"] or "").removesuffix("s").replace("cc", "ml").replace("iu", "u")
    unit = _CONTAINERS.get(unit_text) or find_dose_unit(unit_text) or ""
    if not unit and (match["times_before"] or match["times_after"] or "unit" in match[0]):
        unit = "unit"
    return _NUMBER_WORDS.get(match["number"], match["number"]), unit


def resolve_dose_unit(cell_unit: str, column_unit: str) -> str | None:
    """Return the unit in which to count a cell that states `cell_unit`, or None if its size is unknown."""
    if cell_unit in _INCOMPATIBLE_UNITS:
        return None if find_dose_unit(column_unit) in _INCOMPATIBLE_UNITS[cell_unit] else column_unit
    if cell_unit == "unit" and find_dose_unit(column_unit) != "mL":
        return column_unit
    return find_dose_unit(cell_unit)
