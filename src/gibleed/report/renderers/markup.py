"""Escaping text for the XML of SVG and Word files."""

import re
from html import escape

_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def sanitize_xml(text: str) -> str:
    """Replace each character of `text` that XML does not allow with a space."""
    return _INVALID_XML_CHARACTER.sub(" ", text)


def escape_xml(text: str) -> str:
    """Sanitise `text`, and escape it for an element or an attribute."""
    return escape(sanitize_xml(text))
