"""Serialization of Arrow tables and record batches in the Arrow IPC stream format."""

from collections.abc import Buffer

import numpy as np
import pyarrow as pa


def serialize_table(table: pa.Table | pa.RecordBatch, compression: str | None = None) -> np.ndarray:
    """Return `table` as an IPC stream in a uint8 array. `compression` is "lz4", "zstd" or None."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialize_table(serialized: Buffer | np.ndarray) -> pa.Table:
    """Read the result of `serialize_table`, without copying or validating its buffers."""
    return pa.ipc.open_stream(pa.py_buffer(serialized)).read_all()


def deserialize_batch(serialized: Buffer | np.ndarray) -> pa.RecordBatch:
    """Read a serialized record batch. Unlike `Table.to_batches`, this also returns a batch with no rows."""
    return pa.ipc.open_stream(pa.py_buffer(serialized)).read_next_batch()
