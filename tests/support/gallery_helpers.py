"""Helpers for the tests that inspect or modify a gallery's files."""

import sqlite3
from contextlib import closing


def execute_sql(home, statement, *parameters):
    with closing(sqlite3.connect(home / "gallery.db")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def read_all_files(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
