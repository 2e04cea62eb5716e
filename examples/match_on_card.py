"""Verification against a reference on the user's card. The reader stores no biometric data.

Usage: python match_on_card.py issue KEY_FILE CARD_FILE IMAGE...
       python match_on_card.py verify KEY_FILE CARD_FILE CAMERA

CARD_FILE stands in for a file on an 8 KB smart card. KEY_FILE holds the site's 32 random bytes. The card's content is
encrypted and authenticated with them, because anyone can create a reference of their own finger.
"""

import os
import sys
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fvedge.runtime import Camera, Recognizer, Reference, Watch, read_image

NONCE_SIZE = 12


def issue_card(cipher: AESGCM, card_path: Path, *image_paths: str) -> None:
    """Write the encrypted reference of the finger in `image_paths` to the card."""
    with Recognizer() as recognizer:
        reference = recognizer.create_reference([read_image(path) for path in image_paths])
    nonce = os.urandom(NONCE_SIZE)
    byte_count = card_path.write_bytes(nonce + cipher.encrypt(nonce, reference.to_bytes(), None))
    print(f"Wrote {byte_count} bytes.")


def verify_holder(cipher: AESGCM, card_path: Path, camera_source: str) -> None:
    """Verify the next presentation against the card."""
    data = card_path.read_bytes()
    try:
        reference = Reference.from_bytes(cipher.decrypt(data[:NONCE_SIZE], data[NONCE_SIZE:], None))
    except (InvalidTag, ValueError):
        sys.exit("The card is damaged, or is from another site.")
    # A reader passes its data directory, so that the log and the lockout survive a restart.
    with Recognizer() as recognizer, Camera(camera_source) as camera:
        watch = Watch(recognizer, require_claim=True)
        watch.claim_identity(reference, name=card_path.stem)
        for observation in watch.follow(camera):
            if (decision := observation.decision) is not None:
                print(f"Unlock for {decision.person}." if decision else decision.reason.advice)
                break


command, key_path, card_path, *arguments = sys.argv[1:]
{"issue": issue_card, "verify": verify_holder}[command](
    AESGCM(Path(key_path).read_bytes()), Path(card_path), *arguments
)
