"""Reduce free text to unigrams and bigrams, with rule-based negation detection in the manner of NegEx."""

import re
from itertools import pairwise

from chartcast.core.codes import normalize_name

_NEGATION_PREFIX = "no "
_TOKEN = re.compile(r"negative for|free of|absence of|\w+(?:['\u2019]\w+)*|[.,;:!?()]")
_NEGATION_TRIGGERS = frozenset(
    {"no", "not", "never", "neither", "nor", "without", "denies", "denied", "deny", "denying"}
    | {"negative for", "free of", "absence of"}
)
_SCOPE_TERMINATORS = frozenset(
    {"but", "however", "although", "though", "except", "yet", "with", "has", "reports", "now"}
)
_PHRASE_SEPARATORS = frozenset({",", "(", ")", ":", "and", "or"})
_STOP_WORDS = frozenset(
    {"a", "an", "the", "of", "to", "in", "on", "at", "for", "is", "was", "are", "were", "any", "have"}
)
_NEGATION_SCOPE_WORDS = 6
_MAX_WORD_LENGTH = 40


def extract_terms(text: str) -> list[str]:
    """Return the distinct unigrams and bigrams of `text`, in which negated terms have the prefix `no `.

    `No chest pain. Cough` gives `no chest`, `no pain`, `no chest pain` and `cough`.
    """
    phrases: list[tuple[bool, list[str]]] = [(False, [])]
    remaining_scope = 0
    for token in _TOKEN.findall(re.sub(r"\n\s*\n|\n\s*[-*•]", ". ", text).lower()):
        if token in _STOP_WORDS:
            continue
        # Tokens with digits are omitted: they are doses, dates and ids far more often than findings.
        is_word = token[0].isalpha() and not any(map(str.isdigit, token)) and len(token) <= _MAX_WORD_LENGTH
        if token in _NEGATION_TRIGGERS or token.endswith(("n't", "n\u2019t")):
            remaining_scope = _NEGATION_SCOPE_WORDS
        elif token in _SCOPE_TERMINATORS or token in ".;!?":
            remaining_scope = 0
        elif is_word and token not in _PHRASE_SEPARATORS:
            if phrases[-1][0] != (remaining_scope > 0):
                phrases.append((remaining_scope > 0, []))
            phrases[-1][1].append(normalize_name(token))
            remaining_scope = max(remaining_scope - 1, 0)
            continue
        phrases.append((remaining_scope > 0, []))
    terms = [
        _NEGATION_PREFIX * is_negated + term
        for is_negated, words in phrases
        for term in (*words, *map(" ".join, pairwise(words)))
    ]
    return list(dict.fromkeys(terms))
