"""The encrypted `cache` table of gallery.db: values that are derived from the other tables, and are slow to compute.

Each value is bound to a stamp, which names everything that it was computed from. A value with another stamp fails
authentication like a corrupt one, and both read as missing. Backups omit the table.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fvedge.runtime.errors import CorruptDatabaseError
from fvedge.runtime.gallery.database import Database
from fvedge.runtime.gallery.encryption import Cipher

# Every other row has the id of the finger that it describes.
RECORD_DIRECTORY_ROW_ID = -1
STATISTICS_ROW_ID = -2


class CacheTable:
    """Row access. Call its methods in a transaction. The first write creates the table.

    Args:
        database: The gallery database.
        cipher: The gallery's cipher.
    """

    def __init__(self, database: Database, cipher: Cipher) -> None:
        self._database, self._cipher = database, cipher

    def read_values(self, row_ids: Sequence[int], stamp: str) -> dict[int, bytes]:
        """Return the values that were written with `stamp` and are intact, by row id."""
        values = {}
        with suppress(CorruptDatabaseError):  # also raised for a missing table
            query = f"SELECT id, sealed FROM cache WHERE id IN ({','.join(map(str, row_ids))})"
            for row_id, ciphertext in self._database.execute(query):
                try:
                    values[row_id] = self._cipher.decrypt(ciphertext, f"cache {row_id} {stamp}")
                except CorruptDatabaseError:
                    continue
        return values

    def write_values(self, values: Mapping[int, bytes], stamp: str) -> None:
        """Insert or replace `values`, given by row id."""
        self._database.execute("CREATE TABLE IF NOT EXISTS cache (id INTEGER PRIMARY KEY, sealed BLOB NOT NULL)")
        for row_id, value in values.items():
            ciphertext = self._cipher.encrypt(value, f"cache {row_id} {stamp}")
            self._database.execute("INSERT OR REPLACE INTO cache VALUES (?, ?)", row_id, ciphertext)

    def delete_finger(self, finger_id: int) -> None:
        """Erase every value that may be derived from the templates of a finger."""
        if self._database.has_table("cache"):
            self._database.execute("DELETE FROM cache WHERE id IN (?, ?)", finger_id, STATISTICS_ROW_ID)

    def delete_all_values(self) -> None:
        """Erase the table."""
        self._database.execute("DROP TABLE IF EXISTS cache")


@cache
def compute_code_digest(*package_names: str) -> str:
    """Return a digest of these subpackages of `runtime`, so that no other code reads the values that they computed."""
    digest = hashlib.sha256()
    for package_name in package_names:
        for path in sorted((Path(__file__).parents[1] / package_name).glob("*.py*")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
