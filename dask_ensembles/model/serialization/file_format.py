"""The model file format: a JSON document with compressed arrays and a checksum.

docs/model-files.md gives the layout.
"""

import contextlib
import hashlib
import io
import json
import math
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from dask_ensembles.errors import ModelFileError
from dask_ensembles.io.location import Location
from dask_ensembles.io.output_files import MODEL_SIGNATURE, FileType, detect_file_type, open_atomic

type Document = dict[str, Any]  # JSON values and numeric arrays

FORMAT_VERSION = 1
_HEADER, _LENGTH, _DIGEST_BYTES = struct.Struct("<8sI"), struct.Struct("<Q"), 32
_DECODING_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    OSError,
    MemoryError,
    struct.error,
)


def write_payload(location: Location, document: Document) -> None:
    """Write `document` to `location` atomically."""
    with open_atomic(location) as stream:
        _write_document(stream, document)


def _write_document(stream: IO[bytes], document: Document) -> None:
    digest = hashlib.sha256()

    def write_bytes(data: bytes) -> int:
        digest.update(data)
        stream.write(data)
        return len(data)

    def encode_array(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise TypeError(f"a model file cannot hold {value!r}")
        array, offset = np.ascontiguousarray(value, value.dtype.newbyteorder("<")), stream.tell()
        length = write_bytes(pa.compress(array.reshape(-1).view(np.uint8), "zstd", asbytes=True))
        return {"$array": [array.dtype.str, array.shape, offset, length]}

    write_bytes(_HEADER.pack(MODEL_SIGNATURE, FORMAT_VERSION))
    json_length = write_bytes(json.dumps(document, default=encode_array).encode())
    write_bytes(_LENGTH.pack(json_length))
    stream.write(digest.digest())


def serialize_payload(document: Document) -> bytes:
    """Return the bytes that `write_payload` would store."""
    _write_document(stream := io.BytesIO(), document)
    return stream.getvalue()


def read_payload(location: Location) -> Document:
    """Read and verify the model file or checkpoint at `location`."""
    location.filesystem.invalidate_cache()
    if not location.filesystem.isfile(location.path):
        raise FileNotFoundError(f"no such file: {location}")
    if FileType.MODEL not in detect_file_type(location):
        raise ModelFileError(f"{location} is not a dask-ensembles model")
    return deserialize_payload(location.filesystem.cat_file(location.path), location)


def deserialize_payload(content: bytes, location: Location | str) -> Document:
    """Verify and parse the bytes of a model file. `location` names their source in error messages."""
    data = memoryview(content)
    if len(data) >= _HEADER.size and (version := _HEADER.unpack_from(data)[1]) > FORMAT_VERSION:
        raise ModelFileError(
            f"{location} has format version {version}, but this release reads up to {FORMAT_VERSION}; "
            "upgrade dask-ensembles"
        )
    body = data[:-_DIGEST_BYTES]
    if hashlib.sha256(body).digest() != data[-_DIGEST_BYTES:]:
        raise ModelFileError(f"{location} is damaged: its checksum does not match, so it was truncated or modified")

    def decode_array(entry: Document) -> object:
        if "$array" not in entry:
            return entry
        dtype, shape, offset, length = entry["$array"]
        n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        return np.frombuffer(pa.decompress(body[offset : offset + length], n_bytes, "zstd"), dtype).reshape(shape)

    with translate_format_errors(location):
        end = len(body) - _LENGTH.size
        (json_length,) = _LENGTH.unpack_from(body, end)
        return dict(json.loads(bytes(body[end - json_length : end]), object_hook=decode_array))


@contextlib.contextmanager
def translate_format_errors(location: Location | str) -> Iterator[None]:
    """Raise ModelFileError for any error from decoding a document that has a valid checksum but invalid content."""
    try:
        yield
    except ModelFileError as error:
        raise ModelFileError(f"{location} was not loaded: {error}") from None
    except _DECODING_ERRORS as error:
        raise ModelFileError(f"{location} is not a valid model: {error}") from error
