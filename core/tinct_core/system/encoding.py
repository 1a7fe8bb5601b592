"""Detects the text encoding of what a user's editor or archiver wrote."""

import chardet


def encoding_of(data: bytes) -> str:
    if data.isascii() and not (b"\0" in data or b"\x1b" in data):  # Those would suggest UTF-16 or ISO 2022.
        return "ascii"
    # No editor saves in these two, and plain ASCII such as "a +ZeVnLIqe- b" can pass for them.
    return chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=["utf-7", "hz"])["encoding"] or "utf-8"
