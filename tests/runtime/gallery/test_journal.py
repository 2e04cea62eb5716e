import pytest

from fvedge.runtime import Gallery


@pytest.mark.parametrize(("update_count", "is_scan_expected"), [(3, False), (100, True)])
def test_reader_scans_records_only_beyond_journal(tmp_path, monkeypatch, update_count, is_scan_expected):
    with Gallery(tmp_path) as writer, Gallery(tmp_path) as reader:
        for name in ("ada", "grace", "hedy"):
            writer.add_person(name)
        assert len(reader) == 3
        statements, execute = [], reader.store.database.execute
        monkeypatch.setattr(
            reader.store.database, "execute", lambda *query: statements.append(query[0]) or execute(*query)
        )
        with writer.transaction():
            for card in range(update_count):
                writer.update("ada", card=card)
        writer.remove("grace")
        assert [(person.name, person.card) for person in reader] == [("ada", update_count - 1), ("hedy", None)]
        assert ("SELECT id FROM records" in statements) == is_scan_expected
