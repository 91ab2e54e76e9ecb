"""A connection between two processes that passes NumPy arrays through shared memory.

The memory is an anonymous file. It does not count against /dev/shm, and the kernel frees it when both processes have
exited, however they exit.
"""

import ctypes
import io
import math
import mmap
import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ALIGNMENT_BYTES = 256
GROWTH_BYTES = 16 << 20  # a 1024 px pair and its prediction fit in the first mapping
MFD_CLOEXEC = 1
HEADER = struct.Struct("QQ")  # the offset and length of a pickled message


def create_anonymous_file() -> int:
    """Return the descriptor of a new, empty file that has no name."""
    # Python builds that target an old glibc, such as uv's, lack `os.memfd_create`. macOS has no such call.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create and (descriptor := memfd_create(b"dmgbench", MFD_CLOEXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedMemoryConnection:
    """One end of a connection on which the two ends send alternately.

    Each message is appended to the shared file, and only its position crosses the socket. Received arrays are views of
    the file, which stay valid until either end calls `reset`.

    Attributes:
        socket: The local end of the socket pair.
    """

    def __init__(
        self,
        connected_socket: socket.socket,
        file_descriptor: int,
        pin_memory: Callable[[NDArray[np.uint8]], None] | None = None,
    ) -> None:
        """Take ownership of a socket and a file descriptor.

        Args:
            connected_socket: This end of a socket pair.
            file_descriptor: The shared file, from `create_anonymous_file`.
            pin_memory: Called with each new mapping of the file, to page-lock it.
        """
        connected_socket.setblocking(True)  # `socket.setdefaulttimeout` makes both ends non-blocking
        self.socket, self._file_descriptor, self._pin_memory = connected_socket, file_descriptor, pin_memory
        self._mapping: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._used_bytes = 0

    def reset(self) -> None:
        """Reuse the file from its start, which invalidates the arrays of all earlier messages."""
        self._used_bytes = 0

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocate an array that the next `send` passes without a copy.

        Args:
            shape: Length of each axis.
            dtype: Element type, which with `shape` determines the allocation size.

        Returns:
            An uninitialized array in the shared file.
        """
        offset = self._allocate_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.ndarray(shape, dtype, self._mapping, offset)

    def send(self, message: Any) -> None:
        """Send a message.

        Args:
            message: Any picklable value.

        Raises:
            ConnectionError: If the other end is closed.
        """
        buffer = io.BytesIO()
        _ArrayPickler(buffer, self._share_array).dump(message)
        message_bytes = np.frombuffer(buffer.getbuffer(), np.uint8)
        offset = self._allocate_bytes(len(message_bytes))
        self._mapping[offset : offset + len(message_bytes)] = message_bytes
        self.socket.sendall(HEADER.pack(offset, len(message_bytes)))

    def receive(self) -> Any:
        """Wait for a message.

        Returns:
            The unpickled value. Its arrays are valid until either end calls `reset`.

        Raises:
            ConnectionError: If the other end is closed.
        """
        header = self.socket.recv(HEADER.size, socket.MSG_WAITALL)
        if len(header) < HEADER.size:
            raise ConnectionResetError
        offset, byte_count = HEADER.unpack(header)
        self._used_bytes = offset + byte_count
        self._extend_mapping()
        return _ArrayUnpickler(self._mapping, offset, byte_count).load()

    def close(self) -> None:
        """Close the socket and the file. The memory is freed when no array refers to it."""
        self.socket.close()
        os.close(self._file_descriptor)
        self._mapping = np.empty(0, np.uint8)

    def _allocate_bytes(self, byte_count: int) -> int:
        offset = _round_up(self._used_bytes, ALIGNMENT_BYTES)
        self._used_bytes = offset + byte_count
        self._extend_mapping()
        return offset

    def _extend_mapping(self) -> None:
        """Remap the file if an allocation exceeds the mapping. Existing arrays keep their earlier mapping."""
        if self._used_bytes <= len(self._mapping):
            return
        file_size = os.fstat(self._file_descriptor).st_size
        if file_size < self._used_bytes:
            file_size = _round_up(self._used_bytes * 5 // 4, GROWTH_BYTES)
            os.ftruncate(self._file_descriptor, file_size)
        self._mapping = np.frombuffer(mmap.mmap(self._file_descriptor, file_size), np.uint8)
        if self._pin_memory:
            self._pin_memory(self._mapping)

    def _share_array(self, array: NDArray[Any]) -> tuple[Any, ...]:
        """Return the array's location in the file, after copying it there if necessary."""
        if array.base is not self._mapping:
            source_array, array = array, self.allocate_array(array.shape, array.dtype)
            array[...] = source_array
        return array.shape, array.dtype.str, array.ctypes.data - self._mapping.ctypes.data, array.strides


class _ArrayPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, share_array: Callable[[NDArray[Any]], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._share_array = share_array

    def persistent_id(self, value: Any) -> Any:
        is_numeric_array = type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size > 0
        return self._share_array(value) if is_numeric_array else None


class _ArrayUnpickler(pickle.Unpickler):
    def __init__(self, mapping: NDArray[np.uint8], offset: int, byte_count: int) -> None:
        super().__init__(io.BytesIO(mapping[offset : offset + byte_count].data))
        self._mapping = mapping

    def persistent_load(self, location: Any) -> NDArray[Any]:
        shape, dtype, offset, strides = location
        return np.ndarray(shape, dtype, self._mapping, offset, strides)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
