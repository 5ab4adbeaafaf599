"""A disposable SQLite cache of binary records, shared by concurrent processes."""

import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from pseudosig_cli.errors import PseudosigError
from pseudosig_cli.filesystem import get_cache_directory

T = TypeVar("T")


@dataclass(frozen=True)
class RecordCache:
    """The file `name`.sqlite in the cache directory. Callers validate the records that they read."""

    name: str

    def read_records(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        query = "SELECT key, record FROM labels WHERE key = ? AND typeof(record) = 'blob'"
        rows = [(key,) for key in keys]
        return self._run_transaction(lambda cache: dict(match for row in rows for match in cache.execute(query, row)))

    def write_records(self, records: dict[bytes, bytes]) -> None:
        if records:
            statement = "INSERT OR REPLACE INTO labels VALUES (?, ?)"
            self._run_transaction(lambda cache: cache.executemany(statement, records.items()))

    def _run_transaction(self, transaction: Callable[[sqlite3.Connection], T], rebuild_if_corrupt: bool = True) -> T:
        path = get_cache_directory() / f"{self.name}.sqlite"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, timeout=600)) as cache, cache:
                cache.execute("CREATE TABLE IF NOT EXISTS labels (key BLOB PRIMARY KEY, record BLOB NOT NULL)")
                return transaction(cache)
        except (sqlite3.Error, OSError) as error:
            is_corrupt = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            if not (is_corrupt and rebuild_if_corrupt):
                raise PseudosigError(
                    f"The cache {path} cannot be used: {error}. "
                    "Free some space, delete the cache, or point PSEUDOSIG_CACHE elsewhere."
                ) from error
        path.unlink(missing_ok=True)
        return self._run_transaction(transaction, rebuild_if_corrupt=False)
