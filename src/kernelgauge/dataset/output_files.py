"""The files and folders that a user names for a command's output."""

from pathlib import Path

from kernelgauge.dataset.writing import replace
from kernelgauge.errors import InputError, StorageError


def save_file(path: Path, data: bytes) -> None:
    """The file appears whole or not at all, with its folder made. No device is replaced by it."""
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is a folder or a device")
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, data)
    except (OSError, ValueError) as error:
        raise StorageError(f"{path}: can't be written ({error}); name another --output") from None


def require_new_folder(folder: Path, remedy: str = "name a new folder") -> None:
    """An empty one will do."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: is not empty; {remedy}")
