"""Removal of styled, look-alike and invisible characters."""

import unicodedata

import regex

MAX_INCIDENTAL_SUBSTITUTIONS = 2  # more than this many in one text count as obfuscation

_INVISIBLE = regex.compile(r"[[\p{Default_Ignorable_Code_Point}\p{Cs}\p{Cc}]--\s]+", regex.V1)
_INVISIBLE_IN_WORD = regex.compile(r"(?<=[A-Za-z])(?:\p{Default_Ignorable_Code_Point}|\p{Mn})++(?=[A-Za-z])")
_STACKED_MARKS = regex.compile(r"(?<=[\p{Latin}\d ])\p{Mn}+")
_MANY_MARKS = regex.compile(r"(\p{M}{30})\p{M}+")  # normalising a run takes quadratic time
# Cyrillic and Greek letters that are drawn like Latin ones.
_LOOK_ALIKES = str.maketrans(
    "\u0430\u0441\u0435\u043e\u0440\u0445\u0443\u0456\u0458\u0455\u04bb\u0501\u051b\u051d\u04cf\u03bf\u0261\u0131"
    "\u0410\u0412\u0421\u0415\u041d\u0406\u0408\u041a\u041c\u041e\u0420\u0405\u0422\u0425\u0423"
    "\u0391\u0392\u0395\u0396\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a5\u03a7",
    "aceopxyijshdqwlogi" + "ABCEHIJKMOPSTXY" + "ABEZHIKMNOPTYX",
)


def normalize_unicode(text: str) -> str:
    """Return `text` in NFKC form, which can be much longer."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", _MANY_MARKS.sub(r"\1", text))


def remove_obfuscation(text: str) -> tuple[str, bool]:
    """Return `text` without styled, look-alike and invisible characters, and whether it was obfuscated."""
    if text.isascii() and text.isprintable():
        return text, False
    text = normalize_unicode(text)
    substitution_count = len(_INVISIBLE_IN_WORD.findall(text))
    text = _STACKED_MARKS.sub("", _INVISIBLE.sub("", text))
    latin_text = text.translate(_LOOK_ALIKES)
    if all(letter.isascii() for letter in latin_text if letter.isalpha()):
        substitution_count += sum(old != new for old, new in zip(text, latin_text, strict=True))
        text = latin_text
    return text, substitution_count > MAX_INCIDENTAL_SUBSTITUTIONS
