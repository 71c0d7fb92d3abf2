"""The summary file: versioned, indented JSON that explains itself and carries a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gibleed import __version__
from gibleed.cohort.input_schema import InputSchema
from gibleed.exceptions import InputError
from gibleed.pooling.summary import SiteSummary
from gibleed.utils.files import Destination, write_text

FORMAT_NAME = "gibleed-site-summary"
# Version 2 added two keys to each outcome, `is_primary` and `nonadditivity`.
FORMAT_VERSION = 2
MAX_READ_BYTES = 20 * 2**20
_MAX_LINE_LENGTH = 110
_GUIDE = {
    "purpose": "Descriptive statistics of one hospital's patients, from which `gibleed pool` fits one model for "
    "several hospitals. It holds no row, identifier or date, and no count or mean of one to four patients.",
    "inputs": "Each predictor's histogram. A bin is [mean value, row count], and holds at least five patients.",
    "outcomes, products": "Definitions, totals, and the names of the subsets that describe each. `adjustments` has "
    "one number for each group of each input: a working model's expected events in that group, less those in "
    "computer-generated rows. It adds nothing about who had the outcome. `effects` has one number for each "
    "bin: its effect on the log-odds in this hospital's own model. A level of under 20 patients with a withheld count "
    "is hidden from that model. In a second round, `nonadditivity` has two sums over all rows, which show whether the "
    "pooled model's effects add up here. The same levels are hidden from them.",
    "subsets": "The same histograms, coarser, among the rows with one outcome. A count is given as a range, such as "
    '"1-4", if it is within four patients of none, of all, or of a nested subset\'s count. It is null if the total '
    "would otherwise give a range away. A normal score is a rank, on a scale with mean 0 and standard deviation 1.",
    "correlations": "Between the inputs, to two decimals; each row has its correlations with the rows above it. Cells "
    "of under five patients in any two-way table were replaced by estimates first.",
    "overlap_histograms": "Counts of rows by an arbitrary scrambling of several inputs into eight bins, which has no "
    "clinical meaning. They show when the same patients are submitted twice, or are used to validate the model.",
    "input_schema": "The column headers, units and codes, as the study file states them.",
    "checksum": "Shows accidental change. It is not a signature.",
    "does_not_protect_against": [
        "Comparing summaries of cohorts that differ by a few patients. Release one summary of a cohort for each round.",
        "Someone who already has a patient's inputs, and seeks statistical evidence of that patient's inclusion or "
        "outcome. This is not differential privacy.",
        "A count of 0, or of a whole group, which says something of everyone in that group.",
        "Inference from `effects` and `nonadditivity`, which, like any fitted model, are evidence of where in its "
        "range a count lies.",
        "Combining the tables of three or more overlapping outcomes, which can give a small count within one group.",
        "A --model that was built to single out patients. Take it only from a partner that you trust.",
        "Disclosure about the hospital itself: its case mix and event rates can be read.",
    ],
}


def write_summary(summary: SiteSummary, destination: Destination) -> None:
    """Write `summary` with its guide and checksum."""
    body = summary.model_dump(mode="json")
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "written_by": f"gibleed {__version__}",
        "guide": _GUIDE,
        "checksum": _compute_digest(body),
        "summary": body,
    }
    write_text(destination, _format_json(document, "") + "\n")


def _format_json(value: Any, indent: str) -> str:
    """Indent like `json.dumps`, but keep short values and lists of numbers on one line."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    inner_indent = indent + "  "
    if len(text) + len(indent) <= _MAX_LINE_LENGTH:
        return text
    if isinstance(value, dict):
        lines = [f"{_format_json(key, '')}: {_format_json(item, inner_indent)}" for key, item in value.items()]
    elif isinstance(value, list) and any(isinstance(item, str | list | dict) for item in value):
        lines = [_format_json(item, inner_indent) for item in value]
    else:
        return text
    return f"{text[0]}\n{inner_indent}" + f",\n{inner_indent}".join(lines) + f"\n{indent}{text[-1]}"


def read_json(path: Path) -> Any:
    """Return the content of a summary or a metrics.json, or raise InputError."""
    try:
        if (byte_count := path.stat().st_size) > MAX_READ_BYTES:
            raise InputError(
                f"{path}: the file has {byte_count:,} bytes; expected at most {MAX_READ_BYTES // 2**20} MB.",
                code="pool.file_too_large",
            )
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).", code="pool.unreadable") from error
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: not valid JSON; expected a file from `gibleed summarize`, or a metrics.json from `gibleed "
            "validate`. If it is one, it is truncated: ask for it again.",
            code="pool.invalid_json",
        ) from error


def parse_summary(document: dict[str, Any], file_name: str) -> SiteSummary:
    """Return the summary in a `document` of this format. Raise InputError if it has another version or was changed."""
    if document.get("version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{file_name}: the summary format version is {document.get('version')!r}; gibleed {__version__} reads "
            f"versions 1 to {FORMAT_VERSION}. Use the same release of gibleed at every hospital.",
            code="pool.unsupported_version",
        )
    try:
        if document["checksum"] == _compute_digest(document["summary"]):
            summary = SiteSummary.model_validate(document["summary"])
            InputSchema.model_validate(summary.input_schema)
            return summary
    except (KeyError, ValidationError):
        pass
    raise InputError(
        f"{file_name}: the summary was changed or damaged after it was written. Ask for the original. To leave "
        "something out, remove it from the study file and summarize again.",
        code="pool.corrupt_summary",
    )


def compute_data_digest(summary: SiteSummary) -> str:
    """Return a digest of the summary's tables, which are the same in both rounds."""
    content = summary.model_dump(mode="json", include={"subsets", "correlations", "overlap_histograms"})
    content["groups"] = {name: spec.model_dump(mode="json")["groups"] for name, spec in summary.inputs.items()}
    return _compute_digest(content)


def _compute_digest(body: Any) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
