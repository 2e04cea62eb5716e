"""1:1 verification with an export bundle, using only onnxruntime and NumPy.

Usage: python verify.py BUNDLE_DIRECTORY PROBE.pgm REFERENCE.pgm...
Exits with 0 if the probe is accepted, 1 if it is rejected, and 2 on an error.
"""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import time
import onnxruntime


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # keeps an int8 model exact without VNNI
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def read_frame(path):
    """Return an 8-bit binary PGM file as uint8 of shape (1, 1, height, width)."""
    data = Path(path).read_bytes()
    separator = rb"(?:\s|#[^\n]*\n)+"
    header = re.match(separator.join([b"P5", rb"(\d+)", rb"(\d+)", rb"255\s"]), data)
    if header is None:
        raise ValueError(f"{path} is not an 8-bit binary PGM file")
    return np.frombuffer(data, np.uint8, offset=header.end()).reshape(1, 1, int(header[2]), int(header[1]))


def verify_probe(bundle_directory, frame_paths):
    """Compare the first of `frame_paths` with the others, print the decision, and return whether it is accepted."""
    manifest = json.loads((bundle_directory / "manifest.json").read_text())
    extractor = open_session(bundle_directory / "extractor.onnx")
    verifier = open_session(bundle_directory / "verifier.onnx")

    templates = []
    for path in frame_paths:
        template, status = extractor.run(["template", "status"], {"frame": read_frame(path)})
        if status[0] != 0:
            print(f"reject status={status[0]} ({manifest['gates'][status[0] - 1]['reason']}) {path}")
            return False
        templates.append(template)

    inputs = {"probe_template": templates[0], "reference_templates": np.concatenate(templates[1:])}
    accepted, score, print_score = verifier.run(["accepted", "score", "print_score"], inputs)
    print(f"{'accept' if accepted[0] == 1 else 'reject'} print_score={print_score[0]:.2f} score={score[0]:.2f}")
    return accepted[0] == 1


if __name__ == "__main__":
    if len(sys.argv) < 4:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    try:
        sys.exit(0 if verify_probe(Path(sys.argv[1]), sys.argv[2:]) else 1)
    except Exception as error:  # ONNX Runtime's exceptions have no more specific common base class
        print(error, file=sys.stderr)
        sys.exit(2)
