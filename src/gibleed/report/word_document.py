"""The content of a Word file as plain data."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gibleed.report.document import Block, Figure, Report, Section, Table, Text

AUTHOR_NOTE_PATTERN = re.compile(r"(\[For the authors: [^\]]*\])")


@dataclass(frozen=True)
class WordDocument:
    """A title and its blocks. Each top-level section becomes a first-level heading."""

    title: str
    blocks: Sequence[Block]
    # The label of each table and figure, such as "Table S2".
    labels: Mapping[Table | Figure, str]
    # Whether the text has line numbers and wide spacing, for peer review.
    is_submission: bool = False

    @property
    def figures(self) -> list[Figure]:
        return [block for block in self.labels if isinstance(block, Figure)]


def format_author_note(request: str) -> str:
    """Format `request` as a note to the authors, which is highlighted in the Word file."""
    return f"[For the authors: {request.replace('[', '(').replace(']', ')')}]"


def filter_blocks(blocks: Iterable[Block], is_included: Callable[[Block], bool]) -> list[Block]:
    """Recursively keep the blocks for which `is_included` holds, without CSV-only tables or empty sections."""
    included_blocks: list[Block] = []
    for block in filter(is_included, blocks):
        if isinstance(block, Section):
            if children := filter_blocks(block.blocks, is_included):
                included_blocks.append(replace(block, blocks=children))
        elif not (isinstance(block, Table) and block.form == "data"):
            included_blocks.append(block)
    return included_blocks


def convert_report_to_word(report: Report) -> WordDocument:
    """Convert a custom report: every table and figure, and the text of the sections that set `manuscript`."""
    blocks: list[Block] = [Text(text) for text in (report.subtitle, report.notice) if text]
    for section in report.sections:
        block_types = Block if section.manuscript else Section | Table | Figure
        blocks += filter_blocks([section], lambda block: isinstance(block, block_types))  # noqa: B023
    labels = {block: f"{block.kind.capitalize()} {number}" for block, number in report.numbers.items()}
    return WordDocument(report.title, [*blocks, Text(report.footer, "note")], labels)
