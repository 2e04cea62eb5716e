import contextlib
import errno
import math
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from fvedge.privacy import Account, BudgetExceededError, Ledger, LedgerEntry
from fvedge.runtime.errors import CorruptDatabaseError, InvalidInputError, StorageError

# Written by commit fb9814c.
FORMAT_1_LEDGER = Path(__file__).parent / "fixtures" / "ledger.sqlite"

WORKER_PROGRAM = """
import contextlib, sys
from fvedge.privacy import BudgetExceededError, Ledger
print(flush=True), sys.stdin.read()
for _ in range(20):
    with contextlib.suppress(BudgetExceededError):
        Ledger().record_releases({"ada": [0.25]}, "vendor")
        print("recorded")
"""


@pytest.fixture
def format_1_ledger(data_directory):
    data_directory.mkdir()
    shutil.copyfile(FORMAT_1_LEDGER, data_directory / "ledger.sqlite")
    return Ledger()


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_ledger_reads_format_1(format_1_ledger):
    assert format_1_ledger.list_accounts() == [
        Account("ada", 2, 2.5, 3),
        Account("bob", 1, math.inf, 10),
        Account("cy", 0, 0, math.inf),
    ]


def test_migration_preserves_releases(format_1_ledger):
    rows = execute_sql(format_1_ledger.path, "SELECT * FROM releases")
    assert format_1_ledger.list_releases() == Ledger().list_releases() == [LedgerEntry(*row) for row in rows]
    assert execute_sql(format_1_ledger.path, "PRAGMA user_version") == [(2,)]


def test_migration_removes_plaintext(format_1_ledger, data_directory):
    with contextlib.closing(sqlite3.connect(format_1_ledger.path, isolation_level=None)) as connection:
        connection.executescript(
            "PRAGMA secure_delete = OFF; INSERT INTO limits VALUES ('lovelace', 1);"
            f"INSERT INTO limits VALUES ('{'babbage' * 9000}', 0); DELETE FROM limits WHERE epsilon = 0;"
        )
    format_1_ledger.list_accounts()
    stored_data = b"".join(path.read_bytes() for path in data_directory.iterdir())
    assert not [text for text in (b"lovelace", b"babbage", b"vendor.example") if text in stored_data]


def test_migration_merges_spellings_under_lowest_limit(format_1_ledger):
    with contextlib.closing(sqlite3.connect(format_1_ledger.path, isolation_level=None)) as connection:
        connection.executescript(
            "INSERT INTO limits VALUES ('a.d.a.', 50); INSERT INTO releases VALUES ('a-da', 0.5, 'time', 'vendor');"
        )
    assert format_1_ledger.list_accounts()[0] == Account("ada", 3, 3, 3)
    assert format_1_ledger.set_limit("ada", 99).epsilon_limit == 99


@pytest.mark.parametrize("is_migration", [False, True])
@pytest.mark.parametrize("failing_function", ["_serialize_document", "sync_directory", "Path.replace"])
def test_interrupted_initialization_resumes(request, monkeypatch, is_migration, failing_function):
    original_replace = Path.replace

    def raise_io_error(*arguments):
        if len(arguments) == 2 and arguments[1].name != "ledger.key":
            return original_replace(*arguments)
        raise OSError(errno.EIO, "Input/output error")

    ledger = request.getfixturevalue("format_1_ledger") if is_migration else Ledger()
    with monkeypatch.context() as patch:
        patch.setattr(f"fvedge.privacy.ledger_file.{failing_function}", raise_io_error)
        with pytest.raises(StorageError, match="Input/output"):
            ledger.set_limit("ada", 5)
    assert ledger.set_limit("ada", 5).spent_epsilon == (2.5 if is_migration else 0)


def test_emptied_format_1_ledger_blocks_releases(format_1_ledger):
    format_1_ledger.path.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(CorruptDatabaseError, match="empty"):
            format_1_ledger.record_releases({"ada": [1]}, "vendor")


@pytest.mark.parametrize(
    "corrupt_ledger",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:4096]),
        lambda path: path.unlink(),
        lambda path: path.with_suffix(".key").unlink(),
        lambda path: path.with_suffix(".key").write_bytes(b""),
        lambda path: execute_sql(path, "DELETE FROM document"),
        lambda path: execute_sql(path, "UPDATE document SET ciphertext = substr(ciphertext, 2)"),
    ],
)
def test_corruption_blocks_releases_until_restored(data_directory, tmp_path, corrupt_ledger):
    ledger = Ledger()
    account = ledger.set_limit("ada", 0)
    shutil.copytree(data_directory, tmp_path / "backup")
    corrupt_ledger(ledger.path)
    for _ in range(2):
        with pytest.raises(StorageError, match="restore"):
            ledger.record_releases({"ada": [1]}, "vendor")
    shutil.copytree(tmp_path / "backup", data_directory, dirs_exist_ok=True)
    assert ledger.list_accounts() == [account]


def test_ledger_stores_no_plaintext(data_directory):
    Ledger().record_releases({"lovelace": [1]}, "file:///output/lovelace")
    assert not any(b"lovelace" in path.read_bytes() for path in data_directory.iterdir())


def test_list_releases_filters_by_subject():
    Ledger().record_releases({"O'Neil": [1, math.inf], "bob": [2]}, "vendor")
    assert [entry.true_epsilon for entry in Ledger().list_releases("oneil")] == [1, math.inf]


def test_one_exceeded_limit_blocks_all_subjects():
    Ledger().set_limit("bob", 0)
    with pytest.raises(BudgetExceededError, match=r"'bob'.*\n.*'cy'"):
        Ledger().record_releases({"ada": [1], "bob": [1], "cy": [6], "C.Y.": [6]}, "vendor")
    assert Ledger().list_releases() == []


@pytest.mark.parametrize(("limit", "release_count"), [(0.5, 1), (2, 3)])
def test_limit_that_blocks_default_release_blocks_identifying_release(limit, release_count):
    Ledger().set_limit("ada", limit)
    for epsilon in (1, math.inf):
        with pytest.raises(BudgetExceededError):
            Ledger().record_releases({"ada": [epsilon] * release_count}, "vendor")


@pytest.mark.parametrize(
    ("subject", "spelling"),
    [
        ("O'Neil", "O\u2019Neil"),
        ("O'Neil", "O\u02bcNeil"),
        ("O'Neil", "O\u00b4Neil"),
        ("O'Neil", "o neil"),
        ("Mary-Ann", "MaryAnn"),
        ("Jos\u00e9 \u0141ukasz", "Jose_Lukasz"),
        ("\u0130p\u0131k", "IPIK"),
        ("Ada Lovelace", "Lovelace, Ada"),
        ("ada", "\u0430d\u0430"),
        ("E-0042", "e42"),
    ],
)
def test_limit_applies_to_other_spelling(subject, spelling):
    Ledger().set_limit(subject, 0)
    with pytest.raises(BudgetExceededError):
        Ledger().record_releases({spelling: [1]}, "vendor")


def test_distinct_names_use_separate_accounts():
    subjects = ["amy", "may", "1-23", "12-3", "123", "1,2", "2,1", "\u738b", "\u674e", "#", "+"]
    assert len(Ledger().record_releases({subject: [1] for subject in subjects}, "vendor")) == len(subjects)


def test_ledger_rejects_newer_format(format_1_ledger):
    execute_sql(format_1_ledger.path, "PRAGMA user_version = 3")
    with pytest.raises(StorageError, match="upgrade"):
        format_1_ledger.list_accounts()


def test_epsilon_accumulates_per_subject_up_to_default_limit():
    for _ in range(10):
        Ledger().record_releases({"ada": [0.1] * 10}, "vendor")
    with pytest.raises(BudgetExceededError, match="limit of 10"):
        Ledger().record_releases({"ada": [1e-6]}, "vendor")
    assert Ledger().record_releases({"bob": [1]}, "vendor") == [Account("bob", 1, 1, 10)]


def test_batch_over_limit_records_nothing():
    with pytest.raises(BudgetExceededError, match="limit"):
        Ledger().record_releases({"ada": [6, 6]}, "vendor")
    assert Ledger().list_accounts() == []


def test_concurrent_processes_respect_limit():
    command = [sys.executable, "-c", WORKER_PROGRAM]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    recorded_count = 0
    for worker in workers:
        with worker:
            recorded_count += worker.stdout.read().count("recorded")
    assert recorded_count == 40
    assert Ledger().list_accounts() == [Account("ada", 40, 10, 10)]


def test_identifying_release_exhausts_any_finite_limit():
    ledger = Ledger()
    assert ledger.record_releases({"ada": [math.inf]}, "vendor")[0].is_identified
    ledger.set_limit("ada", 1e9)
    for epsilon in (0.01, math.inf):
        with pytest.raises(BudgetExceededError, match="identifying"):
            ledger.record_releases({"ada": [epsilon]}, "vendor")
    ledger.set_limit("ada", math.inf)
    assert ledger.record_releases({"ada": [1]}, "vendor")[0].release_count == 2


@pytest.mark.parametrize("epsilon", [0.01, math.inf])
def test_zero_limit_blocks_all_releases(epsilon):
    Ledger().set_limit("ada", 0)
    with pytest.raises(BudgetExceededError, match="limit of 0"):
        Ledger().record_releases({"ada": [epsilon]}, "vendor")


@pytest.mark.parametrize("limit", [-1, math.nan])
def test_set_limit_rejects_invalid_value(limit):
    with pytest.raises(InvalidInputError, match="at least 0"):
        Ledger().set_limit("ada", limit)


def test_subject_variants_use_one_account():
    for subject in ("Zo\u00eb O'Neil; --", " zoe\u0308  o'neil; --"):
        Ledger().record_releases({subject: [1]}, "vendor")
    assert Ledger().list_accounts() == [Account("zo\u00eb o'neil; --", 2, 2, 10)]


@pytest.mark.parametrize("subject", ["", "  ", None, "a" * 201, "a\x1b[2J", "a\u200b", "\udcff"])
def test_ledger_rejects_invalid_subject(subject):
    with pytest.raises(InvalidInputError, match="subject"):
        Ledger().record_releases({subject: [1]}, "vendor")


def test_ledger_file_is_owner_only():
    Ledger().record_releases({"ada": [1]}, "vendor")
    assert [path.stat().st_mode & 0o077 for path in Ledger().path.parent.iterdir()] == [0, 0]


def test_corrupt_ledger_raises_and_is_unmodified(data_directory):
    data_directory.mkdir()
    corrupt_data = b"corrupt" * 100
    Ledger().path.write_bytes(corrupt_data)
    with pytest.raises(StorageError, match="restore"):
        Ledger().record_releases({"ada": [1]}, "vendor")
    assert Ledger().path.read_bytes() == corrupt_data
