"""Frame acquisition: cameras, streams, recordings and image files."""

from fvedge.runtime.video.camera import Camera
from fvedge.runtime.video.commands import GSTREAMER_PROGRAM, RPICAM_PROGRAM
from fvedge.runtime.video.discovery import find_cameras, list_cameras
from fvedge.runtime.video.image_files import IMAGE_SUFFIXES, get_natural_sort_key, is_image_file
from fvedge.runtime.video.images import IMAGE_FORMATS, convert_to_gray, downscale_frame, halve_image, read_image
from fvedge.runtime.video.source_names import is_url, redact_source

__all__ = [
    "GSTREAMER_PROGRAM",
    "IMAGE_FORMATS",
    "IMAGE_SUFFIXES",
    "RPICAM_PROGRAM",
    "Camera",
    "convert_to_gray",
    "downscale_frame",
    "find_cameras",
    "get_natural_sort_key",
    "halve_image",
    "is_image_file",
    "is_url",
    "list_cameras",
    "read_image",
    "redact_source",
]
