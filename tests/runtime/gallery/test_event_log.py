import csv
import io
import time

from helpers import render_frame

from fvedge.runtime import Event, Gallery
from fvedge.runtime.gallery import event_log, write_csv

DAY_S = 86400


def test_log_merges_changes_and_decisions_in_order(recognizer):
    log = recognizer.gallery.log
    recognizer.gallery.suspend("ada")
    log.record(Event("granted", "bob"))
    recognizer.gallery.update("ada", card=123456)
    recognizer.remove("ada")
    assert [event.event for event in log.events(4)] == ["removed", "updated", "granted", "suspended"]
    ada_events = list(log.events(person=" ada"))
    assert [event.event for event in ada_events] == ["removed", "updated", "suspended", "enrolled"]
    assert ada_events[1].detail == "card"


def test_log_accepts_decision_during_write_transaction(recognizer, home):
    with Gallery(home) as other_gallery, other_gallery.store.write_transaction():
        assert [decision.person for decision in recognizer.watch([render_frame(1)] * 3)] == ["ada"]


def test_pagination_handles_equal_timestamps():
    with Gallery() as gallery:
        for index in range(1200):
            gallery.log.record(Event("denied", detail=str(index), time=index // 7))
        assert [int(event.detail) for event in gallery.log.events()] == list(range(1199, -1, -1))
        assert [event.detail for event in gallery.log.events(2, before=1)] == ["6", "5"]


def test_prune_deletes_excess_and_expired_events(monkeypatch):
    monkeypatch.setattr(event_log, "MAX_EVENTS", 3)
    now = time.time()
    timestamps = {"excess": now, "expired": now - 91 * DAY_S, "clock_unset": 60, "recent": now - 89 * DAY_S}
    with Gallery() as gallery:
        for event_type, timestamp in timestamps.items():
            gallery.log.record(Event(event_type, time=timestamp))
        gallery.log.prune()
        assert [event.event for event in gallery.log.events()] == ["recent", "expired", "clock_unset"]
        gallery.log.retention_days = 90
        gallery.log.prune()
        assert [event.event for event in gallery.log.events()] == ["recent", "clock_unset"]


def test_missing_log_file_is_logged(recognizer, home):
    recognizer.close()
    (home / "log.db").unlink()
    with Gallery(home) as gallery:
        assert next(gallery.log.events()).event == "log_lost"


def test_event_json_has_published_keys():
    assert list(Event("granted", "ada", "thumb", "match", "text", time=0).to_json().items()) == [
        ("event", "granted"),
        ("person", "ada"),
        ("finger", "thumb"),
        ("reason", "match"),
        ("detail", "text"),
        ("time", "1970-01-01T00:00:00.000+00:00"),
        *((key, None) for key in ("person_id", "actor", "reader", "old_value", "new_value")),
    ]


def test_csv_has_published_columns():
    write_csv([Event("granted", "ada", "thumb", "match", "text", time=0)], file := io.StringIO())
    header, row = file.getvalue().splitlines()
    assert header.startswith("\ufefftime,event,person,finger,reason,detail,")
    assert row.startswith("1970-01-01T00:00:00.000+00:00,granted,ada,thumb,match,text,")


def test_csv_escapes_formulas_and_numbers():
    names = ["=1+1", "+x", "-x", "@x", "\uff1dx", "007", "a;=1", 'Zoë "Z", 王']
    write_csv([Event("granted", name, time=0) for name in names], file := io.StringIO())
    rows = csv.DictReader(io.StringIO(file.getvalue().removeprefix("\ufeff")))
    assert [row["person"] for row in rows] == [*(f"'{name}" for name in names[:6]), "a;'=1", names[7]]
