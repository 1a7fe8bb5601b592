"""Makes the responses that a browser saves as a file."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from fastapi.responses import StreamingResponse
from zipstream import ZipStream

CHUNK_BYTES = 2**20


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name, safe='')}"}


def zipped(files: Mapping[str, Path | bytes], name: str) -> StreamingResponse:
    """Streams a zip of the files, which are given by their names in it. Its length is stated, so a break shows."""
    stream = ZipStream(sized=True)
    for member, content in files.items():
        stream.add(content, member) if isinstance(content, bytes) else stream.add_path(content, member)
    headers = {"Content-Length": str(len(stream)), **attachment(name)}
    return StreamingResponse(_in_chunks(stream), media_type="application/zip", headers=headers)


def _in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins a zip's many small pieces, since each that is sent costs a switch between threads."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
