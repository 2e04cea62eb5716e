import threading
from contextlib import closing

from helpers import wait_until

from fvedge.service.demo import Demo


def test_demo_adds_another_finger_and_grants_it(tmp_path):
    with closing(Demo(tmp_path)) as demo:
        (thread := threading.Thread(target=demo.door.run)).start()
        try:
            enrollment = demo.door.start_enrollment("Ada", "left index")
            while enrollment.is_active:
                demo.present_finger("Ada")
                wait_until(lambda: demo.camera.is_empty)
            assert len(demo.door.gallery.fingers("Ada")) == 2
            demo.present_finger("Ada")
            wait_until(lambda: (event := demo.door.last_decision) and event.finger == "left index")
        finally:
            demo.door.stop()
            thread.join()
