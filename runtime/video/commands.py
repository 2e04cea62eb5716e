"""The command lines of the sources that run as a child process."""

import shlex
from dataclasses import dataclass

from fvedge.runtime.errors import ConfigurationError
from fvedge.runtime.video.settings import DEFAULT_RESOLUTION, CameraSettings

RPICAM_PROGRAM = "rpicam-vid"
GSTREAMER_PROGRAM = "gst-launch-1.0"
DESCRIPTOR_PLACEHOLDER = "{fd}"
BITS_PER_PIXEL = {"GREY": 8, "Y16": 16, "YU12": 12, "NV12": 12}  # each of these formats starts with its luma plane

_FRAME_RATE = 30
# These programs pad each row unless the width is a multiple of:
_RPICAM_WIDTH_ALIGNMENT = 128  # on a Raspberry Pi 5; 64 on earlier models
_GSTREAMER_WIDTH_ALIGNMENT = 4


@dataclass(frozen=True)
class FrameCommand:
    """A program that writes raw frames with no header or padding.

    Attributes:
        arguments: The program and its arguments. If one contains "{fd}", the frames are read from the file descriptor
            that replaces it, and otherwise from stdout.
        resolution: (width, height) in pixels.
        pixel_format: A key of `BITS_PER_PIXEL`.
        is_preset: Whether the arguments contain no text from the user, so that the program's errors have no password.
        warnings: One message for each setting that the command does not use.
    """

    arguments: list[str]
    resolution: tuple[int, int]
    pixel_format: str
    is_preset: bool
    warnings: list[str]

    @property
    def frame_byte_count(self) -> int:
        """The size of one frame."""
        return self.resolution[0] * self.resolution[1] * BITS_PER_PIXEL[self.pixel_format] // 8


def build_command(source: str, settings: CameraSettings) -> FrameCommand:
    """Build the command of a source.

    Args:
        source: "rpicam:INDEX", "argus:INDEX", "gstreamer:PIPELINE" or "command:PROGRAM ARGUMENTS".
        settings: The requested settings.

    Returns:
        The command.

    Raises:
        ConfigurationError: The source is malformed, or does not support the resolution or the pixel format.
    """
    kind, _, value = (part.strip() for part in source.partition(":"))
    resolution = settings.resolution or DEFAULT_RESOLUTION
    requested_format = settings.pixel_format and settings.pixel_format.upper().strip()
    is_preset = kind in ("rpicam", "argus")
    if is_preset and not (value.isdecimal() and len(value) <= 2):
        raise ConfigurationError(f"The source {kind}: must be followed by a camera index, such as {kind}:0.")
    if kind == "rpicam":
        pixel_format, arguments = "YU12", _build_rpicam_arguments(int(value), resolution, settings)
    elif kind == "command":
        pixel_format, arguments = requested_format or "GREY", _split_arguments(value, resolution, settings)
        if pixel_format not in BITS_PER_PIXEL:
            raise ConfigurationError(f"pixel_format must be one of {', '.join(BITS_PER_PIXEL)}, got {pixel_format}.")
        _validate_resolution(resolution, 2 if BITS_PER_PIXEL[pixel_format] == 12 else 1)
    else:
        build_pipeline = _build_argus_pipeline if is_preset else _split_arguments
        pixel_format = "GREY"
        arguments = _build_gstreamer_arguments(build_pipeline(value, resolution, settings), resolution)
    warnings = [
        f"The camera's {name} is not applied; add the placeholder {{{name}}} to the source."
        for name in ("exposure", "gain")
        if getattr(settings, name) is not None and not has_control(source, name)
    ]
    if requested_format not in (None, "GREY", pixel_format):
        warnings.append(f"The camera's pixel format is GREY, not the requested {requested_format}; remove the setting.")
    return FrameCommand(arguments, resolution, pixel_format, is_preset, warnings)


def has_control(source: str, name: str) -> bool:
    """Return whether the command of `source` uses the setting `name`, which is "exposure" or "gain"."""
    return source.startswith(("rpicam:", "argus:")) or f"{{{name}}}" in source


def _build_rpicam_arguments(index: int, resolution: tuple[int, int], settings: CameraSettings) -> list[str]:
    _validate_resolution(resolution, _RPICAM_WIDTH_ALIGNMENT)
    options = f"--camera {index} --width {resolution[0]} --height {resolution[1]} --framerate {_FRAME_RATE}"
    # Denoising would remove the noise that distinguishes a live image from a frozen one.
    options += " --timeout 0 --nopreview --verbose 0 --denoise off --codec yuv420 --flush --output -"
    options += f" --shutter {round(settings.exposure)}" if settings.exposure is not None else ""
    options += f" --gain {settings.gain:g}" if settings.gain is not None else ""
    return [RPICAM_PROGRAM, *options.split()]


def _build_argus_pipeline(index: str, resolution: tuple[int, int], settings: CameraSettings) -> list[str]:
    pipeline = ["nvarguscamerasrc", f"sensor-id={int(index)}", "tnr-mode=0", "ee-mode=0"]
    if settings.exposure is not None:
        exposure_ns = round(settings.exposure * 1000)
        pipeline.append(f"exposuretimerange={exposure_ns} {exposure_ns}")
    if settings.gain is not None:
        pipeline += [f"gainrange={settings.gain:g} {settings.gain:g}", "ispdigitalgainrange=1 1"]
    caps = f"video/x-raw(memory:NVMM),width={resolution[0]},height={resolution[1]},framerate={_FRAME_RATE}/1"
    return [*pipeline, "!", caps, "!", "nvvidconv", "!", "video/x-raw,format=I420"]


def _build_gstreamer_arguments(pipeline: list[str], resolution: tuple[int, int]) -> list[str]:
    _validate_resolution(resolution, _GSTREAMER_WIDTH_ALIGNMENT)
    caps = f"video/x-raw,format=GRAY8,width={resolution[0]},height={resolution[1]},pixel-aspect-ratio=1/1"
    # The frames use their own descriptor, because elements such as nvarguscamerasrc print to stdout.
    sink = f"! videoconvert ! videoscale ! {caps} ! fdsink fd={DESCRIPTOR_PLACEHOLDER}"
    return [GSTREAMER_PROGRAM, "--quiet", "--no-fault", *pipeline, *sink.split()]


def _split_arguments(text: str, resolution: tuple[int, int], settings: CameraSettings) -> list[str]:
    """Replace the placeholders in `text`, and split it at unquoted whitespace."""
    values = {"width": resolution[0], "height": resolution[1], "exposure": settings.exposure, "gain": settings.gain}
    for name, value in values.items():
        if value is not None:
            text = text.replace(f"{{{name}}}", f"{float(value):.10g}")
        elif f"{{{name}}}" in text:
            raise ConfigurationError(f"The source contains {{{name}}}, but {name} is not set; set it.")
    try:
        arguments = shlex.split(text)
    except ValueError:
        raise ConfigurationError("The source has an unclosed quotation mark or a trailing backslash.") from None
    if not arguments or "\0" in text:
        raise ConfigurationError("The source must have a command or a pipeline after the colon, with no NUL character.")
    return arguments


def _validate_resolution(resolution: tuple[int, int], width_alignment: int) -> None:
    if resolution[0] % width_alignment or (width_alignment > 1 and resolution[1] % 2):
        raise ConfigurationError(
            f"resolution must have an even height and a width that is a multiple of {width_alignment} for this source, "
            f"got {resolution}."
        )
