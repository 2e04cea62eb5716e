import shutil

import onnx
import pytest
from helpers import render_enrollment_frames, render_frame, wait_until

from fvedge.runtime import Event, Gallery, Reason
from fvedge.runtime.errors import SyncError
from fvedge.runtime.inference import BUNDLED_MODEL, Model
from fvedge.service.config import load_config


def synchronize_devices(*devices):
    for device in (*devices, *devices):
        device.synchronize_gallery()
    assert all(device.get_records() == devices[0].get_records() for device in devices)


def get_names(device):
    return [person.name for person in device.gallery.people()]


@pytest.fixture
def doors(add_device):
    """Two doors at which ada is enrolled."""
    front, back = add_device("front"), add_device("back")
    front.enroll_finger("ada", 1)
    synchronize_devices(front, back)
    return front, back


def test_agent_transfers_people_fingers_and_site_records(doors, add_device):
    front, back = doors
    back.gallery.update("ada", card=7)
    back.gallery.set_site_record("note", [1])
    synchronize_devices(back, front)
    replacement = add_device("replacement")
    assert replacement.get_records() == back.get_records()
    assert replacement.recognizer.identify(render_frame(1)).person == "ada"
    assert (front.gallery.people()[0].card, front.gallery.get_site_records()) == (7, {"note": [1]})
    assert next(front.gallery.log.events(person="ada")).actor == "sync"


def test_removal_overwrites_data_on_server(doors, nats_server):
    front, back = doors
    ciphertexts = [*nats_server.read_values("records").values(), *nats_server.read_values("captures").values()]
    stored_bytes = nats_server.read_stored_bytes()
    assert [ciphertext in stored_bytes for ciphertext in ciphertexts] == [True] * 3
    assert not any(text in stored_bytes for text in (b'"ada"', b"finger 1", b"JFIF", b"front"))
    back.gallery.remove("ada")
    synchronize_devices(back, front)
    assert not front.recognizer.identify(render_frame(1))
    stored_bytes = nats_server.read_stored_bytes()
    assert [ciphertext[:32] in stored_bytes for ciphertext in ciphertexts] == [False] * 3


def test_reenrollment_replaces_captures_on_server(doors, nats_server):
    front, back = doors
    previous_keys = nats_server.read_values("captures").keys()
    back.recognizer.enroll("ada", render_enrollment_frames(1))
    synchronize_devices(back, front)
    (key,) = nats_server.read_values("captures")
    assert key not in previous_keys and front.recognizer.identify(render_frame(1)).person == "ada"


def test_offline_changes_merge_and_denial_wins(doors, nats_server):
    front, back = doors
    front.gallery.update("ada", suspended=True)
    synchronize_devices(front, back)
    nats_server.stop_process()
    front.gallery.update("ada", suspended=True)
    back.gallery.update("ada", suspended=False, card=7)
    with pytest.raises(SyncError, match=nats_server.address):
        front.synchronize_gallery()
    nats_server.start_process()
    synchronize_devices(front, back)
    assert back.recognizer.identify(render_frame(1)).reason is Reason.SUSPENDED
    assert front.gallery.people()[0].card == 7


def test_independent_enrollments_become_one_person(add_device):
    front, back = add_device("front"), add_device("back")
    front.enroll_finger("ada", 1)
    back.enroll_finger("Ada", 1)
    synchronize_devices(front, back)
    assert (len(front.gallery), len(front.gallery.fingers())) == (1, 1)


def test_removal_applies_to_independent_enrollment(add_device):
    front, back = add_device("front"), add_device("back")
    back.enroll_finger("ada", 1)
    front.enroll_finger("ada", 1)
    front.gallery.remove("ada")
    synchronize_devices(back, front)
    assert not back.gallery.fingers()
    back.enroll_finger("ada", 1)
    synchronize_devices(back, front)
    assert front.recognizer.identify(render_frame(1)).person == "ada"


def test_one_finger_under_two_names_suspends_both(add_device, monkeypatch):
    monkeypatch.setattr("fvedge.service.sync.importer._MIN_RETRY_DELAY_S", 0)
    front, back = add_device("front"), add_device("back")
    front.enroll_finger("ada", 1)
    back.enroll_finger("grace", 1)
    synchronize_devices(front, back)
    assert [(person.name, person.suspended) for person in front.gallery] == [("ada", True), ("grace", True)]


def test_replayed_records_do_not_undo_removal(doors, nats_server, add_device):
    front, _ = doors
    old_values = {bucket: nats_server.read_values(bucket) for bucket in ("records", "captures")}
    front.gallery.remove("ada")
    front.synchronize_gallery()
    for bucket, values in old_values.items():
        nats_server.write_values(bucket, values)
    front.synchronize_gallery()
    assert not get_names(front) and not get_names(add_device("new")) and not nats_server.read_values("captures")


def test_modified_and_swapped_records_are_rejected_and_repaired(doors, nats_server, add_device):
    front, _ = doors
    (first_key, first_value), (second_key, _) = nats_server.read_values("records").items()
    nats_server.write_values("records", {first_key: first_value[:-1], second_key: first_value})
    new_door = add_device("new")
    assert new_door.synchronize_gallery().rejected_count == 2 and not new_door.get_records()
    synchronize_devices(front, new_door)
    assert new_door.synchronize_gallery().get_warnings() == []


def test_finger_without_authentic_captures_is_reported_and_repaired(doors, nats_server, add_device):
    nats_server.write_values("captures", dict.fromkeys(nats_server.read_values("captures"), b"corrupt"))
    new_door = add_device("new")
    assert new_door.synchronize_gallery().failed_count == 1 and not new_door.gallery.fingers()
    doors[0].synchronize_gallery()
    wait_until(lambda: new_door.synchronize_gallery() and new_door.gallery.fingers())


def test_doors_refill_emptied_server(doors, nats_server, add_device):
    front, _ = doors
    nats_server.stop_process()
    shutil.rmtree(nats_server.store_directory)
    nats_server.start_process()
    front.synchronize_gallery()
    assert add_device("new").recognizer.identify(render_frame(1)).person == "ada"


def test_door_with_other_model_extracts_own_templates(doors, add_device, tmp_path):
    graph = onnx.load(BUNDLED_MODEL)
    graph.doc_string = "another digest"
    Gallery(tmp_path / "side", model=Model(graph.SerializeToString())).close()
    side = add_device("side")
    assert side.gallery.model_digest != doors[0].gallery.model_digest
    assert side.recognizer.identify(render_frame(1)).person == "ada"


def test_site_log_has_each_event_once_with_door_and_actor(doors):
    from fvedge.service.sync.commands import read_events

    front, back = doors
    back.gallery.log.record(Event("granted", "ada", reader="entry"))
    with front.gallery.acting_as("login:grace"):
        front.gallery.remove("ada")
    synchronize_devices(front, back)
    events = [event for event in read_events(back.home, load_config(back.home), None, 1e9) if event.person]
    assert [(event.event, event.reader, event.actor) for event in events] == [
        ("removed", "front", "login:grace"),
        ("granted", "back/entry", None),
        ("enrolled", "front", "api"),
    ]
