"""Channels: Dask connections that one thread uses with blocking calls for the duration of a training loop.

A tree level can take less time than a message takes through two event loops, so the thread reads and writes a TCP or
TLS socket directly. Channels are created and closed on the event loop.
"""

import asyncio
import concurrent.futures
import contextlib
import pickle
import socket
import struct
import threading
from collections.abc import Coroutine
from typing import Any

import numpy as np
from distributed.comm import Comm
from distributed.comm.tcp import TCP
from distributed.protocol import ToPickle
from distributed.protocol.pickle import dumps

from dask_ensembles.numerics.buffers import CACHE_LINE_BYTES, BufferPool

type Frames = list[bytes | memoryview]  # a pickle stream followed by its out-of-band buffers

MAX_COALESCED_BYTES = 2**16  # larger frames are sent without a copy


def serialize_message(message: object) -> Frames:
    """Pickle `message` without copying its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    return [dumps(message, buffer_callback=buffers.append), *(buffer.raw() for buffer in buffers)]


def deserialize_message(frames: Frames) -> Any:
    """Unpickle a message, whose arrays are views of `frames`."""
    return pickle.loads(frames[0], buffers=frames[1:])


def unwrap_payload(payload: object) -> Any:
    """Remove the `ToPickle` wrapper that remains on an in-process message, which Dask does not serialize."""
    return payload.data if isinstance(payload, ToPickle) else payload


class Channel:
    """A channel over any Comm, through the event loop. Sending and receiving raise OSError once either end closes."""

    def __init__(self, comm: Comm) -> None:
        self._comm, self._event_loop = comm, asyncio.get_running_loop()
        self._pending: concurrent.futures.Future | None = None

    @staticmethod
    def build_from_comm(comm: Comm) -> Channel:
        """Take over `comm`, with direct socket access if it has a socket."""
        return _SocketChannel(comm) if isinstance(comm, TCP) else Channel(comm)

    def send_frames(self, frames: Frames) -> None:
        arrays = [np.frombuffer(frame, np.uint8) for frame in frames]
        self._run_coroutine(self._comm.write({"frames": ToPickle(arrays)}))

    def receive_frames(self) -> Frames:
        frames: Frames = unwrap_payload(self._run_coroutine(self._comm.read())["frames"])
        return frames

    def close(self) -> None:
        self._comm.abort()
        if self._pending is not None:
            self._pending.cancel()

    def _run_coroutine[T](self, coroutine: Coroutine[object, object, T]) -> T:
        try:
            self._pending = future = asyncio.run_coroutine_threadsafe(coroutine, self._event_loop)
            return future.result()
        except concurrent.futures.CancelledError, RuntimeError:
            raise ConnectionAbortedError("the connection was closed") from None


class _SocketChannel(Channel):
    """A channel on a blocking socket.

    A message is the frame count and the frame sizes, as uint64, then each frame, padded so that arrays are aligned.
    """

    def __init__(self, comm: TCP) -> None:
        super().__init__(comm)
        if comm.stream is None:
            raise ConnectionAbortedError("the connection was closed")
        self._socket, self._socket_lock, self._buffer_pool = comm.stream.socket, threading.Lock(), BufferPool()
        comm.stream.io_loop.remove_handler(self._socket)
        self._socket.setblocking(True)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # a response may stay unread for as long as a slower worker takes
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)

    def send_frames(self, frames: Frames) -> None:
        unsent: Frames = [struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))]
        with self._socket_lock:
            for frame in frames:
                padding = bytes(-len(frame) % CACHE_LINE_BYTES)
                if len(frame) > MAX_COALESCED_BYTES:
                    self._socket.sendall(b"".join(unsent))
                    self._socket.sendall(frame)
                    unsent = [padding]
                else:
                    unsent += frame, padding
            self._socket.sendall(b"".join(unsent))

    def receive_frames(self) -> Frames:
        with self._socket_lock:
            [n_frames] = struct.unpack("<Q", self._receive_into(bytearray(8)))
            sizes = struct.unpack(f"<{n_frames}Q", self._receive_into(bytearray(8 * n_frames)))
            n_bytes = sum(size + -size % CACHE_LINE_BYTES for size in sizes)
            remaining = self._receive_into(self._buffer_pool.acquire_buffer(n_bytes))
        frames: Frames = []
        for size in sizes:
            frames.append(remaining[:size])
            remaining = remaining[size + -size % CACHE_LINE_BYTES :]
        return frames

    def close(self) -> None:
        # This wakes a blocked thread. SSLSocket.shutdown would also unwrap the socket while that thread uses it.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        is_locked = self._socket_lock.acquire(timeout=1)  # the descriptor must not be reused while a thread has it
        super().close()
        if is_locked:
            self._socket_lock.release()

    def _receive_into(self, buffer: bytearray | memoryview) -> memoryview:
        """Fill `buffer` from the socket and return a view of it."""
        view = unfilled = memoryview(buffer)
        while unfilled:
            if not (n_read := self._socket.recv_into(unfilled)):
                raise ConnectionResetError("the connection was closed")
            unfilled = unfilled[n_read:]
        return view
