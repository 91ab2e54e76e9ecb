"""An append-only log of completed work, from which an interrupted run resumes."""

from contextlib import suppress
from pathlib import Path

import msgspec

from dmgbench.core.files import build_write_error


class Journal[Entry]:
    """A JSON Lines file of entries. Append an entry only after its output files are written."""

    def __init__(self, path: Path, entry_type: type[Entry]) -> None:
        self.path = path
        self._decoder = msgspec.json.Decoder(entry_type)

    def read(self) -> list[Entry]:
        """Return the valid entries in order, or an empty list if the file does not exist."""
        entries = []
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else []:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a line truncated by an interrupted write
                entries.append(self._decoder.decode(line))
        return entries

    def append(self, entry: Entry) -> None:
        """Append an entry to the file.

        Args:
            entry: Value that msgspec can encode, which is written as one JSON line.

        Raises:
            DmgbenchError: If the file cannot be written.
        """
        try:
            with self.path.open("ab") as file:
                # Write the newline first, so that a truncated line cannot corrupt this entry.
                file.write(b"\n" + msgspec.json.encode(entry))
        except OSError as error:
            raise build_write_error(self.path, error) from error
