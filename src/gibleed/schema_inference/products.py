"""Proposals that relate doses to the transfusion outcome, and that split a cell with several blood products."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gibleed.cohort.missing_codes import MAX_INVALID_FRACTION
from gibleed.io.parsers.doses import split_products
from gibleed.schema_inference.entries import KeyOptions, ProposalEntry, StudyKeys, StudyLine
from gibleed.schema_inference.numeric import infer_dose_unit_options
from gibleed.schema_inference.profiling import ProfiledColumn
from gibleed.schema_inference.unknown_columns import get_outcome_values

_MAX_PRODUCT_WORD_COUNT = 2_000
_PROBED_WORD_COUNT = 20


def propose_mixed_products(column: ProfiledColumn, dose_unit: str | None) -> list[ProposalEntry]:
    """Propose a dose for each product in cells such as "RBC 2u + FFP 500 mL", if the column names several."""
    if column.kind == "yesno" or len(column.word_counts) > _MAX_PRODUCT_WORD_COUNT:
        return []
    if not any(map(str.isalpha, "".join(column.word_counts))):
        return []
    words = column.non_yesno_words
    if not any(map(split_products, words[:: 1 + len(words) // _PROBED_WORD_COUNT])):
        return []
    amounts_by_word = {word: amounts for word in words if (amounts := split_products(word))}
    units_by_product: dict[str, Counter[str]] = {}
    for word, amounts in amounts_by_word.items():
        for amount in amounts:
            if amount.digits:
                units_by_product.setdefault(amount.product, Counter())[amount.unit] += column.count_rows([word])
    # Words such as "none given" may be as frequent as the amounts.
    if len(units_by_product) < 2 or 2 * len(amounts_by_word) < len(words):
        return []
    entries = []
    for product, unit_counts in units_by_product.items():
        is_volume = unit_counts.most_common(1)[0][0] == "mL"
        options = infer_dose_unit_options(product, column, (), dose_unit, is_volume=is_volume)
        lines = tuple(
            StudyLine("doses", product, {"column": column.header} | keys | {"mixed": True}) for keys in options.choices
        )
        entries.append(
            ProposalEntry(column.header, "ambiguous" if options.question else "used", lines, options.question)
        )
    return entries


def propose_transfusion_from_dose(
    entries: Sequence[ProposalEntry], columns: Mapping[str, ProfiledColumn]
) -> list[ProposalEntry]:
    """Propose the outcome `transfusion` as a dose of red cells above 0, if no column records it."""
    active_entries = [entry for entry in entries if entry.is_active]
    if any(entry.lines[0].name == "transfusion" for entry in active_entries):
        return []
    proposals = []
    for entry in active_entries:
        if not (line := next((line for line in entry.lines if line.name == "red_cells"), None)):
            continue
        column = columns[entry.header]
        if not (line.value.get("mixed") or column.empty_count or (column.parse_as_numbers("dose").values == 0).any()):
            # Every row would be yes.
            continue
        keys: StudyKeys = {"column": entry.header, "above": 0}
        keys |= {"missing": line.value["missing"]} if "missing" in line.value else {}
        options = KeyOptions([keys])
        if line.value.get("mixed"):
            options &= KeyOptions([{}], "Does any blood product count as a transfusion?")
        elif any(phrase in entry.note for phrase in ("Is it ", "not known")):
            options &= KeyOptions([{}], "Does an amount above 0 mean that red cells were transfused?")
        if column.empty_count > MAX_INVALID_FRACTION * len(column.cells):
            options &= KeyOptions([{"no": [""]}, {}], 'Is an empty cell no transfusion (`""`), or not known?')
        lines = tuple(StudyLine("outcomes", "transfusion", choice) for choice in options.choices)
        proposals.append(
            ProposalEntry(entry.header, "ambiguous" if options.question else "used", lines, options.question)
        )
    return proposals


def add_when_keys(entries: list[ProposalEntry], columns: Mapping[str, ProfiledColumn]) -> list[ProposalEntry]:
    """Add `when = "transfusion"` to each dose, unless patients who are not counted as transfused also receive it."""
    transfusion_entry = next(
        (entry for entry in entries if entry.is_active and entry.lines[0].name == "transfusion"), None
    )
    if transfusion_entry is None:
        return entries
    transfusion_keys = transfusion_entry.lines[0].value
    transfusion_column = columns[transfusion_keys["column"]]
    outcome_values = get_outcome_values(transfusion_column)
    if "above" in transfusion_keys:
        outcome_values = (transfusion_column.parse_as_numbers("dose").values > 0).astype(float)

    def is_limited_to_transfused(line: StudyLine) -> bool:
        column = columns[line.value["column"]]
        if column is transfusion_column:
            return True
        if line.value.get("mixed"):
            recipient_words = [word for word in column.non_yesno_words if split_products(word)]
            recipient_mask = column.get_word_mask(recipient_words)
        else:
            recipient_mask = column.parse_as_numbers("dose").values > 0
        if outcome_values is not None:
            exception_count = (outcome_values[recipient_mask] == 0).sum()
        else:
            # Whichever code is yes, nearly all recipients must have it.
            code_counts = transfusion_column.cells.filter(recipient_mask).value_counts()[:, 1].to_numpy()
            exception_count = recipient_mask.sum() - code_counts.max(initial=0)
        return bool(exception_count <= MAX_INVALID_FRACTION * recipient_mask.sum())

    def add_when_key(entry: ProposalEntry) -> ProposalEntry:
        lines = tuple(
            replace(line, value=line.value | {"when": "transfusion"})
            if line.table == "doses" and is_limited_to_transfused(line)
            else line
            for line in entry.lines
        )
        if entry.status == "used" and transfusion_entry.status == "ambiguous" and lines != entry.lines:
            # Until `transfusion` is answered, the study cannot refer to it.
            if not columns[entry.header].empty_count:
                return entry
            question = "Is an empty cell zero where there was no transfusion (`when`)? Answer `transfusion` first."
            return replace(entry, status="ambiguous", lines=lines + entry.lines, note=question)
        return replace(entry, lines=lines)

    return list(map(add_when_key, entries))
