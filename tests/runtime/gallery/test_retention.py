import sqlite3
import threading
import time
from contextlib import closing

import pytest

from fvedge.runtime import Event, Gallery
from fvedge.runtime.gallery import event_log, pruning, retention

HOUR_S = 3600
DAY_S = 24 * HOUR_S


class SimulatedClock:
    """Replaces the clocks that the retention reads. An event's type is the true time at which it was logged."""

    def __init__(self, gallery):
        self.log = gallery.log
        self.true_time = self.boot_time = 1.8e9
        self.error_s = 0

    def read(self):
        return retention.ClockReading(
            str(self.boot_time), self.boot_time + self.error_s, self.true_time - self.boot_time
        )

    def reboot(self, downtime_s):
        self.true_time = self.boot_time = self.true_time + downtime_s

    def run_days(self, day_count, uptime_s=DAY_S):
        for _ in range(day_count):
            self.log.record(Event(str(self.true_time), time=self.true_time + self.error_s))
            self.true_time += uptime_s
            if uptime_s < DAY_S:
                self.reboot(DAY_S - uptime_s)
            self.log.prune()

    def get_ages_in_days(self):
        return sorted(round((self.true_time - float(event.event)) / DAY_S) for event in self.log.events())


@pytest.fixture
def clock(monkeypatch):
    with Gallery() as gallery:
        clock = SimulatedClock(gallery)
        monkeypatch.setattr(retention, "read_clocks", clock.read)
        monkeypatch.setattr(pruning, "_BATCH_INTERVAL_S", 0)
        gallery.log.retention_days = 10
        yield clock


@pytest.mark.parametrize("jump_days", [-20000, -365, -2, 0, 2, 30, 365])
@pytest.mark.parametrize("is_reboot", [False, True])
def test_clock_jump_and_its_correction_do_not_change_retention(clock, jump_days, is_reboot):
    clock.run_days(12)
    for clock.error_s in (jump_days * DAY_S, 0):
        if is_reboot:
            clock.reboot(0)
        for _ in range(6):
            clock.log.prune()
            assert clock.get_ages_in_days() == list(range(1, 11))
            clock.run_days(1)


@pytest.mark.parametrize("uptime_s", [60, 8 * HOUR_S, DAY_S - 60])
def test_events_expire_on_device_that_restarts_daily(clock, uptime_s):
    clock.run_days(30, uptime_s)
    assert clock.get_ages_in_days() in (list(range(1, 11)), list(range(1, 12)))


def test_events_expire_on_device_that_boots_with_unset_clock(clock):
    for _ in range(15):
        clock.reboot(0)
        clock.error_s = -clock.true_time
        clock.run_days(1)
    assert clock.get_ages_in_days() == list(range(1, 11))


def test_count_limit_keeps_newest_events_after_backward_jump(clock, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_EVENTS", 4)
    clock.run_days(4)
    clock.error_s = -365 * DAY_S
    clock.run_days(2)
    assert clock.get_ages_in_days() == [1, 2, 3, 4]


@pytest.mark.parametrize("origin", ["backup", "format 1"])
def test_imported_events_survive_fast_clock_and_are_pruned_oldest_first(clock, monkeypatch, origin):
    events = [Event(str(timestamp := clock.true_time - age * DAY_S), time=timestamp) for age in range(8)]
    clock.error_s = 365 * DAY_S
    if origin == "backup":
        clock.log.change_events.import_events(events)
    else:
        for event in events:
            clock.log.change_events.insert_event(event)
    clock.log.prune()
    assert clock.get_ages_in_days() == list(range(8))
    monkeypatch.setattr(event_log, "MAX_EVENTS", 3)
    clock.log.prune()
    assert clock.get_ages_in_days() == [0, 1, 2]
    clock.run_days(9)
    assert [event.time for event in clock.log.change_events.read_events()] == [event.time for event in events[:2]]


def test_prune_does_not_hold_locks_between_batches(home, monkeypatch):
    def record_in_other_thread(_):
        thread = threading.Thread(target=lambda: (len(gallery), gallery.log.record(Event("granted"))))
        thread.start()
        thread.join(30)

    with Gallery(home) as gallery:
        with gallery.log.access_events.database.transaction(write=True):
            for _ in range(250):
                gallery.log.record(Event("denied", time=time.time() - 2 * DAY_S))
        gallery.log.retention_days = 1
        monkeypatch.setattr(time, "sleep", record_in_other_thread)
        gallery.log.prune()
        assert [event.event for event in gallery.log.events()] == ["granted"] * 3


def test_malformed_clock_period_does_not_block_logging(home):
    with Gallery(home) as gallery:
        gallery.log.record(Event("denied"))
        with closing(sqlite3.connect(home / "log.db")) as connection, connection:
            connection.execute("UPDATE clock_periods SET uptime_s = 'text', boot_time = NULL")
        gallery.log.record(Event("granted"))
        gallery.log.retention_days = 1
        gallery.log.prune()
        assert [event.event for event in gallery.log.events()] == ["granted", "denied"]
