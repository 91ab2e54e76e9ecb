"""Reader for `torch.save` files that executes none of their code.

`torch.load` rejects a whole file if it has one unknown object beside the tensors, or uses pickle protocol 4 or 5, and
torch 2.16 can load the pre-1.6 format only by executing it. This reader imports no name from a pickle: each name maps
to a tensor component or to an inert stub.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
LENGTH_BYTES = 8
_DTYPES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UntypedStorage": torch.uint8,
}


class UnsupportedContentError(Exception):
    """Raised for an intact file that is not a readable checkpoint. The message is a sentence that states the cause."""


class ObjectStub(dict):
    """Inert replacement for a pickled object. It keeps only the items of a dictionary subclass.

    Attributes:
        pickled_name: The qualified name of the class or function that the stub replaces.
    """

    pickled_name = ""
    __hash__ = object.__hash__  # type: ignore[assignment]

    def _ignore_arguments(self, *_: object, **__: object) -> None:
        pass

    __init__ = __setstate__ = extend = add = _ignore_arguments

    def __call__(self, *_: object) -> "ObjectStub":
        return type(self)()


class _StoredTensor(NamedTuple):
    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype | None = None  # None for the dtype of the storage


def read_torch_checkpoint(checkpoint_path: Path) -> object:
    """Read a `torch.save` file in the zip format or in the pre-1.6 format.

    Args:
        checkpoint_path: File to read.

    Returns:
        The stored dictionaries, tensors and primitive values. Other objects are replaced by `ObjectStub` instances.

    Raises:
        UnsupportedContentError: If the file is another kind of zip archive or pickle, or has an unsupported storage.
        Exception: A corrupt file can raise almost any exception.
    """
    with checkpoint_path.open("rb") as file:
        is_zip_archive = file.read(2) == b"PK"
        file.seek(0)
        return _read_zip_format(zipfile.ZipFile(file)) if is_zip_archive else _read_legacy_format(file)


def _read_zip_format(archive: zipfile.ZipFile) -> object:
    """Read an archive that contains `NAME/data.pkl`, and one `NAME/data/KEY` for each storage."""
    member_names = archive.namelist()
    root_directory = next(
        (path.parent for path in map(PurePosixPath, member_names) if path.parts[1:] == ("data.pkl",)), None
    )
    if root_directory is None:
        raise UnsupportedContentError("It is a zip archive that torch.save did not write: unpack it first")
    if f"{root_directory}/byteorder" in member_names and archive.read(f"{root_directory}/byteorder") != b"little":
        raise UnsupportedContentError("It has big-endian tensors: save it again as safetensors")
    storage_types: dict[str, Any] = {}

    @cache
    def read_storage(storage_key: str) -> Tensor:
        member, dtype = (
            archive.getinfo(f"{root_directory}/data/{storage_key}"),
            _get_storage_dtype(storage_types[storage_key]),
        )
        with archive.open(member) as file:
            return _read_storage(file, member.file_size // dtype.itemsize, dtype)

    with archive.open(f"{root_directory}/data.pkl") as file:
        return _materialize_tensors(_DataUnpickler(file, storage_types).load(), read_storage)


def _read_legacy_format(file: IO[bytes]) -> object:
    """Read the pre-1.6 format from `file`.

    It has five pickles (magic number, version, system information, payload and storage keys), followed by the element
    count and data of each storage.
    """
    storage_types: dict[str, Any] = {}
    if _DataUnpickler(file, storage_types).load() != MAGIC_NUMBER:
        raise UnsupportedContentError("It is a pickle that torch.save did not write: save it with torch.save")
    _version, _system, payload, storage_keys = (_DataUnpickler(file, storage_types).load() for _ in range(4))
    storages_by_key = {
        key: _read_storage(
            file, int.from_bytes(file.read(LENGTH_BYTES), "little"), _get_storage_dtype(storage_types[key])
        )
        for key in storage_keys
    }
    return _materialize_tensors(payload, storages_by_key.__getitem__)


class _DataUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage_types: dict[str, Any]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 stored NumPy data as text
        self.storage_types = storage_types

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _StoredTensor(*arguments[:4])
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda *arguments: _StoredTensor(*arguments[:4])._replace(dtype=arguments[6])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":  # a tensor with attributes
                return lambda rebuild, _type, arguments, _state: rebuild(*arguments)
            case "builtins" | "__builtin__", "getattr":  # protocol 2 refers to a nested class in this way
                return lambda _, attribute: _create_stub_class(attribute)
            case "torch", _ if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
        return _create_stub_class(f"{module}.{name}")

    def persistent_load(self, persistent_id: Any) -> Any:
        if persistent_id[0] != "storage":  # a "module" ID holds a class and its source code
            return persistent_id[1]
        self.storage_types[persistent_id[2]] = persistent_id[1]
        return persistent_id[2]


def _create_stub_class(pickled_name: str) -> type[ObjectStub]:
    """Create a new `ObjectStub` subclass for `pickled_name`, because a pickle can mutate a shared class."""
    return type("ObjectStub", (ObjectStub,), {"pickled_name": pickled_name})


def _get_storage_dtype(storage_type: type[ObjectStub]) -> torch.dtype:
    if (dtype := _DTYPES.get(storage_type.pickled_name.rpartition(".")[2])) is None:
        raise UnsupportedContentError(f"It has a tensor of the type {storage_type.pickled_name}: save float weights")
    return dtype


def _read_storage(file: IO[bytes], element_count: int, dtype: torch.dtype) -> Tensor:
    storage = torch.empty(element_count, dtype=dtype)
    if file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:  # type: ignore[attr-defined]
        raise EOFError
    return storage


def _materialize_tensors(payload: object, get_storage: Callable[[str], Tensor], max_depth: int = 2) -> object:
    """Replace tensor records with tensors, down to `max_depth`. A state dict is at the top level or under one key."""
    if isinstance(payload, _StoredTensor):
        storage = get_storage(payload.storage_key)
        return storage.view(payload.dtype or storage.dtype).as_strided(payload.shape, payload.strides, payload.offset)
    if isinstance(payload, dict) and payload and max_depth:
        return {key: _materialize_tensors(value, get_storage, max_depth - 1) for key, value in payload.items()}
    return payload
