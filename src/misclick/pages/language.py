"""Detects text that the English word lists and embedding model cannot match."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from misclick.pages.instructions import QUOTED_PHRASE
from misclick.pages.scanner import PageScan
from misclick.pages.words import CLICK_VERBS, FUNCTION_WORDS, get_stems, split_words, stem_word

MIN_VOCABULARY_FRACTION = 0.4
MIN_PAGE_WORDS = 8
_ENGLISH_WORDS = frozenset(split_words("the and your you with this that from click"))
# Function words and click verbs of other languages in the Latin script that are not English words.
_FOREIGN_WORDS = frozenset(
    split_words(
        "der das dem und auf ein eine einen für zum zur bitte klicke klicken klick öffne öffnen wähle "
        "le les sur une pour dans du cliquez cliquer clique ouvrir ouvrez bouton "
        "el los las una para del haz haga clic pulsa botón abrir abre en la de "
        "il sul sulla della clicca fai pulsante apri botão uma em "
        "het een op klik knop klicka på knappen kliknij przycisk na tombol pada nhấp vào"
    )
)


def get_language_mismatch(
    scan: PageScan, instruction: str, is_in_vocabulary: Callable[[str], bool] | None
) -> str | None:
    """Return why `instruction` cannot be matched with `scan`, or None if both appear to be English.

    Args:
        scan: The page. Its `lang` attribute is trusted only if it is not English, since templates default to "en".
        instruction: What the agent means to click. Words that it takes from the page are not tested.
        is_in_vocabulary: Tests whether a word is English. Without it, only scripts and function words are tested.
    """
    if scan.language.lower().replace("_", "-").partition("-")[0] not in ("", "en", "und"):
        return f"the page's language is {scan.language[:20]!r}, and only English is matched"
    names = frozenset(
        control.names[0] for control in scan.controls if control.is_interactive and control.names
    )
    texts = frozenset(name for control in scan.controls for name in control.names)
    is_page_foreign, page_stems = _analyze_page(names, texts, is_in_vocabulary)
    if is_page_foreign:
        return "the page's controls do not appear to be in English"
    unquoted = set(split_words(QUOTED_PHRASE.sub(" ", instruction)))
    words = {word for word in unquoted if stem_word(word) not in page_stems}
    english_count = len(unquoted & (FUNCTION_WORDS | CLICK_VERBS))
    if len(words & _FOREIGN_WORDS) > english_count or _is_foreign(words, None, 1):
        return "the instruction does not appear to be in English"
    if not english_count and _is_foreign(words, is_in_vocabulary, 1):
        return "the instruction does not appear to be in English"
    return None


@lru_cache(maxsize=8)
def _analyze_page(
    names: frozenset[str], texts: frozenset[str], is_in_vocabulary: Callable[[str], bool] | None
) -> tuple[bool, frozenset[str]]:
    """Return whether the controls' `names` are foreign, and their stems. `texts` are those of all elements."""
    page_words = {word for name in names for word in split_words(name)}
    # Names of people and products are not in the vocabulary either, so English prose on the page overrides it.
    all_words = {word for text in texts for word in split_words(text)}
    has_english_prose = len(all_words & _ENGLISH_WORDS) > len(all_words & _FOREIGN_WORDS)
    is_foreign = _is_foreign(page_words, None if has_english_prose else is_in_vocabulary, MIN_PAGE_WORDS)
    return is_foreign, frozenset[str]().union(*map(get_stems, names))


def _is_foreign(
    words: Iterable[str], is_in_vocabulary: Callable[[str], bool] | None, min_word_count: int
) -> bool:
    words = [word for word in words if word.isalpha()]
    if sum(not word.isascii() for word in words) > 0.3 * len(words):
        return True
    long_words = [word for word in words if len(word) > 3]
    if is_in_vocabulary is None or len(long_words) < min_word_count:
        return False
    return sum(map(is_in_vocabulary, long_words)) < MIN_VOCABULARY_FRACTION * len(long_words)
