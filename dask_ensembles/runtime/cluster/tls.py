"""Prevents the failure of one TLS connection from closing the other connections of its thread.

OpenSSL has one error queue per thread. When a write fails with EPIPE or ECONNRESET, CPython raises without clearing
that queue, and the thread's next non-blocking read, on any socket, raises the same error
(https://github.com/python/cpython/issues/148594). All connections of a Dask process share one thread, so any peer that
disconnects could disconnect a client or a worker. A read can write too: it sends an alert after an unexpected EOF.
"""

import functools
import ssl
from collections.abc import Callable


@functools.cache
def protect_tls_connections() -> None:
    """Make this process clear OpenSSL's error queue after each socket error. Idempotent."""
    # SSLContext.sslsocket_class would not apply to the connections that are already open.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for name in ("do_handshake", "read", "send"):
        setattr(ssl.SSLSocket, name, _wrap_socket_method(getattr(ssl.SSLSocket, name), context))


def dask_setup(server: object) -> None:
    """Entry point for `dask scheduler --preload`, which protects the connections made before the first fit."""
    protect_tls_connections()


def _wrap_socket_method[**P, R](method: Callable[P, R], context: ssl.SSLContext) -> Callable[P, R]:
    @functools.wraps(method)
    def call_method(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(*args, **kwargs)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):  # CPython clears the queue when it raises SSLError
                # `ssl` does not expose ERR_clear_error, but creating an SSLObject calls it.
                context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)
            raise

    return call_method
