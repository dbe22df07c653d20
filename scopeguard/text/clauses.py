"""Splitting of a sentence in Spanish, French, German, Portuguese, Chinese or Japanese where a request can start."""

import regex

MIN_CLAUSE_BYTES = 15  # in UTF-8, which gives Han and kana about the weight of three Latin letters

_BOUNDARY = regex.compile(
    r"[,;:\u3001\u3002\u00bf\u00a1]"
    r"| (?:y|pero|luego|además|et|mais|puis|ensuite|und|aber|außerdem|e|mas|depois|and|but) "
    r"|然后|另外|顺便|还有|そして|それから|それと|ついでに"
    r"|(?<=\p{Lo}) | (?=\p{Lo})"
)


def split_clauses(sentence: str) -> list[str]:
    """Return the clauses of the normalized `sentence` that are long enough to be a request, unless it has only one."""
    parts = [part.strip() for part in _BOUNDARY.split(sentence)]
    clauses = [part for part in parts if len(part.encode()) >= MIN_CLAUSE_BYTES]
    return clauses if len(clauses) > 1 else []
