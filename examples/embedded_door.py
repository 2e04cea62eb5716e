"""Access control embedded in an application. Usage: python embedded_door.py DATA_DIRECTORY CAMERA"""

import sys

from fvedge.runtime import Camera, Recognizer

data_directory, camera_source = sys.argv[1:]
with Recognizer(data_directory) as recognizer, Camera(camera_source) as camera:
    for decision in recognizer.watch(camera):
        if decision:
            print(f"Unlock for {decision.person}.")
        else:
            print(decision.reason.advice)
