"""Two-factor access: a card claims an identity, and the finger verifies it.

Usage: python card_and_finger.py DATA_DIRECTORY CAMERA

Card numbers are read from stdin, one per line, as a USB card reader in keyboard mode types them.
"""

import sys
import threading

from fvedge.runtime import Camera, FvedgeError, Recognizer, Watch


def read_cards(recognizer: Recognizer, watch: Watch) -> None:
    """Claim the holder of each card. An unknown card claims None, which no finger matches."""
    for line in sys.stdin:
        try:
            watch.claim_identity(recognizer.gallery.find_by_card(int(line)))
            print("Place your finger.", flush=True)
        except (ValueError, FvedgeError):
            print("The card could not be checked; present it again.", flush=True)


data_directory, camera_source = sys.argv[1:]
with Recognizer(data_directory) as recognizer, Camera(camera_source) as camera:
    watch = Watch(recognizer, require_claim=True)
    threading.Thread(target=read_cards, args=(recognizer, watch), daemon=True).start()
    for observation in watch.follow(camera):
        if (decision := observation.decision) is not None:
            print(f"Unlock for {decision.person}." if decision else decision.reason.advice, flush=True)
