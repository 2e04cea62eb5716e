import time

from fvedge.service.sync.status import Heartbeat, SyncStatus, compare_heartbeats


def test_status_reports_lag_offline_diverged_and_replaced_doors():
    now = time.time()
    own = Heartbeat("front", now, revision=10, pending_count=0, digest="a", digest_age_s=900)
    heartbeats = {
        "1": own,
        "2": Heartbeat("back", now - 3600, 7, 1, "b", 900),
        "3": Heartbeat("side", now, 10, 0, "c", 900),
        "4": Heartbeat("front", now - 3600, 1, 0, "d", 900),
    }
    status = SyncStatus(is_connected=True, doors=compare_heartbeats(own, heartbeats))
    assert [(door.id, door.is_online, door.lag, door.is_diverged) for door in status.doors] == [
        ("2", False, 4, False),
        ("1", True, 0, False),
        ("3", True, 0, True),
    ]
    offline_warning, divergence_warning = status.get_warnings()
    assert "back" in offline_warning and "side" in divergence_warning
    assert SyncStatus.decode_line(status.encode_line()) == status
