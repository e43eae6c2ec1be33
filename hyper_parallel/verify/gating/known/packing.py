"""Many rows of words that repeat, as one short line of text. A rule has thousands of cases, and each is a row."""

import base64
import json
import zlib
from collections.abc import Sequence
from itertools import takewhile

_MAX_UNPACKED_BYTES = 16 << 20
_MAX_WORDS = 16 << 20


def packed(rows: Sequence[Sequence[str]]) -> str:
    """Each word is its number, and each row leaves out what it shares with the one before. Columns compress best."""
    words = sorted({word for row in rows for word in row})
    letters = {word: chr(32 + number) for number, word in enumerate(words)}
    texts = sorted("".join(map(letters.__getitem__, row)) for row in rows)
    shared = [len(list(takewhile(bool, map(str.__eq__, *pair)))) for pair in zip(["", *texts], texts)]
    columns = [
        "".join(text[place] for text, start in zip(texts, shared) if start <= place < len(text))
        for place in range(max(map(len, texts), default=0))
    ]
    counts = ["".join(chr(48 + count) for count in own) for own in (shared, map(len, texts))]
    content = json.dumps([words, *counts, columns], ensure_ascii=False, separators=(",", ":"))
    return base64.b64encode(zlib.compress(content.encode(errors="surrogatepass"), 9)).decode()


def unpacked(text: str) -> list[list[str]]:
    """Raises ``ValueError``, ``TypeError`` or ``LookupError`` if the text is damaged."""
    try:
        stream = zlib.decompressobj()
        words, shared, lengths, columns = json.loads(stream.decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES))
        if not stream.eof or sum(map(ord, lengths)) - 48 * len(lengths) > _MAX_WORDS:
            raise ValueError("cut short, or too large")
        supplies, rows = list(map(iter, columns)), [list[str]()]
        for start, length in zip(map(ord, shared), map(ord, lengths), strict=True):
            own = ["" + words[ord(next(supply)) - 32] for supply in supplies[start - 48 : length - 48]]
            rows.append(rows[-1][: start - 48] + own)
    except (zlib.error, StopIteration, RecursionError) as error:
        raise ValueError(error) from error
    return rows[1:]
