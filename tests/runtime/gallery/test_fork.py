import subprocess
import sys

import numpy as np
from helpers import render_frame

PROGRAM = """
import os, subprocess, sys, threading
import numpy as np
from fvedge.runtime import Event, Gallery, Recognizer, StorageError

home, probe = sys.argv[1], np.load(sys.argv[2])
recognizer, is_stopped, event_count = Recognizer(home), threading.Event(), 0
recognizer.identify(probe)

def record_events():
    global event_count
    while not is_stopped.is_set():
        recognizer.identify(probe)
        recognizer.gallery.log.record(Event("granted"))
        event_count += 1

def run_in_other_process(statement):
    program = f"from fvedge.runtime import Gallery\\nwith Gallery({home!r}) as gallery: {statement}"
    subprocess.run([sys.executable, "-c", program], check=True)
"""
DAEMON_PROGRAM = """
read_descriptor, write_descriptor = os.pipe()
if os.fork():
    os._exit(0)
os.close(write_descriptor)
os.read(read_descriptor, 1)
try:
    recognizer.identify(probe)
except StorageError as error:
    print("forked child" in str(error))
with Recognizer(home) as new_recognizer:
    print(new_recognizer.identify(probe).person)
    run_in_other_process("pass")
    run_in_other_process("gallery.remove('ada')")
    print(new_recognizer.identify(probe).person, flush=True)
    new_recognizer.gallery.update("bob", card=7)
    run_in_other_process("print(gallery.person('bob').card)")
"""
BUSY_PARENT_PROGRAM = """
thread = threading.Thread(target=record_events)
thread.start()
for _ in range(3):
    if not os.fork():
        try:
            recognizer.identify(probe)
        except StorageError:
            recognizer.close()
            with Gallery(home) as gallery:
                gallery.log.record(Event("child"))
            sys.exit(0)
        sys.exit(1)
    print(os.wait()[1], flush=True)
is_stopped.set()
thread.join()
recognizer.gallery.suspend("ada")
run_in_other_process("print(gallery.check(), gallery.person('ada').suspended)")
run_in_other_process(f"print(len(list(gallery.log.events())) - {event_count})")
"""


def run_program(program, home, tmp_path):
    np.save(tmp_path / "probe.npy", render_frame(1))
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM + program, home, tmp_path / "probe.npy"]
    return subprocess.check_output(command, text=True, timeout=100).split()


def test_daemon_rejects_inherited_recognizer_and_opens_new_one(recognizer, home, tmp_path):
    recognizer.close()
    assert run_program(DAEMON_PROGRAM, home, tmp_path) == ["True", "ada", "None", "7"]


def test_fork_beside_busy_thread_neither_hangs_nor_loses_writes(recognizer, home, tmp_path):
    recognizer.close()
    assert run_program(BUSY_PARENT_PROGRAM, home, tmp_path) == ["0", "0", "0", "[]", "True", "6"]
