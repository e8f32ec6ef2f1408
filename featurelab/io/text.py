"""Stream a text file as UTF-8 chunks, with decompression and character set detection."""

import codecs
import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import chardet
from xopen import xopen

from featurelab.errors import FeaturelabError
from featurelab.io.locations import Location, open_file

FIRST_CHUNK_BYTES = 128 << 10  # small, since many callers read only the header
CHUNK_BYTES = 16 << 20
MAX_ROW_BYTES = 32 << 20
DETECTED_CHARSETS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1250", "cp1251", "cp1253"),
    *("cp1254", "cp932", "cp949", "gb18030"),
)
LOOKAHEAD_BYTES = 64 << 10  # in case the first non-ASCII byte is at the end of its chunk


def _detect_charset(chunk: bytes) -> str:
    detection_result = chardet.detect(
        chunk, max_bytes=len(chunk), include_encodings=DETECTED_CHARSETS
    )
    return codecs.lookup(detection_result["encoding"] or "utf-8").name


def read_utf8_chunks(file: Location, charset: str | None = None) -> Iterator[bytes]:
    """Yield the content of `file` as UTF-8 chunks.

    If `charset` is None, the character set is detected at the first non-ASCII byte.
    """
    detected_charset, is_first_chunk = None, True
    decoder = codecs.getincrementaldecoder(charset)() if charset else None
    with open_decompressed(file) as stream:
        while chunk := stream.read(FIRST_CHUNK_BYTES if is_first_chunk else CHUNK_BYTES):
            if not decoder and not chunk.isascii():
                chunk += stream.read(LOOKAHEAD_BYTES)
                decoder = codecs.getincrementaldecoder(detected_charset := _detect_charset(chunk))()
            if decoder and detected_charset != "utf-8":  # Arrow validates UTF-8
                chunk = decoder.decode(chunk).encode()
            yield chunk.removeprefix(codecs.BOM_UTF8) if is_first_chunk else chunk
            is_first_chunk = False
        if decoder:
            decoder.decode(b"", final=True)


@contextmanager
def open_decompressed(file: Location) -> Iterator[IO[bytes]]:
    with io.BufferedReader(open_file(file)) as stream:
        if not stream.peek(4).startswith(b"PK\x03\x04"):
            with xopen(stream, "rb", threads=0) as decompressed_stream:
                yield decompressed_stream
            return
        with zipfile.ZipFile(stream) as archive:
            if "[Content_Types].xml" in archive.namelist():
                raise FeaturelabError(f"{file} is an Excel or Office file; save it as CSV")
            member_names = [
                member_name
                for member_name in archive.namelist()
                if not re.search(r"(^|/)(\.|__MACOSX|$)", member_name)
            ]
            if len(member_names) != 1:
                raise FeaturelabError(
                    f"the ZIP archive {file} contains {len(member_names)} files, expected 1; "
                    "unpack it"
                )
            with archive.open(member_names[0]) as entry_stream:
                yield entry_stream


def find_last_line_end(text: bytes, end_offset: int | None = None) -> int:
    """Return the offset after the last line break in `text[:end_offset]`, or 0 if there is none."""
    return text.rfind(b"\n", 0, end_offset) + 1 or text.rfind(b"\r", 0, end_offset) + 1


def raise_if_row_too_long(file: Location, incomplete_row: bytes, line_number: int) -> None:
    if len(incomplete_row) > MAX_ROW_BYTES:
        raise FeaturelabError(
            f"line {line_number} of {file} is over {MAX_ROW_BYTES >> 20} MB long; "
            "shorten or remove it"
        )


def read_complete_lines(file: Location, charset: str | None) -> Iterator[list[bytes]]:
    """Yield the complete lines of `file`, as one list per chunk."""
    pending_bytes, line_count = b"", 0
    for chunk in read_utf8_chunks(file, charset):
        pending_bytes += chunk
        end_offset = find_last_line_end(pending_bytes)
        lines, pending_bytes = pending_bytes[:end_offset].splitlines(), pending_bytes[end_offset:]
        line_count += len(lines)
        raise_if_row_too_long(file, pending_bytes, line_count + 1)
        yield lines
    yield pending_bytes.splitlines()


def find_line(file: Location, value: str, charset: str | None) -> int | None:
    """Return the 1-based number of the first line of `file` that contains `value`, or None.

    `value` matches in any quoting style.
    """
    longest_substring = max(re.split(r'["\\\r\n]', value), key=len).encode()
    lines = (line for chunk in read_complete_lines(file, charset) for line in chunk)
    return next(
        (line_number for line_number, line in enumerate(lines, 1) if longest_substring in line),
        None,
    )
