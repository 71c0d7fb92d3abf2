"""Translation of clinical terms from the English of the data files, by `i18n/locales/*/clinical.toml`."""

from functools import cache

from gibleed.i18n.catalog import DEFAULT_LANGUAGE, LOCALES_DIRECTORY, MessageCatalog, list_languages, read_message_file


def translate_term(key: str, english_text: str, language: str) -> str:
    """Return the catalogue's text for `key` in `language`, a tag such as "zh-CN", or else `english_text`."""
    if language == DEFAULT_LANGUAGE:
        return english_text
    return MessageCatalog.from_language_tag(language).get_message(key, english_text)


def list_translations(key: str) -> list[str]:
    """Return the text for `key` in every other language that has one."""
    return [terms[key] for terms in _load_translated_terms() if key in terms]


@cache
def _load_translated_terms() -> list[dict[str, str]]:
    """Read only the clinical terms: every command needs them, and the whole catalogue is several times as long."""
    paths = (LOCALES_DIRECTORY / language / "clinical.toml" for language in list_languages())
    return [read_message_file(path) for path in paths if path.exists()]
