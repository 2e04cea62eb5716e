import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fvedge.runtime import InvalidInputError
from fvedge.runtime.video import convert_to_gray, downscale_frame, read_image
from fvedge.runtime.video.images import MAX_DOWNSCALED_PIXEL_COUNT
from fvedge.simulator import Finger, Sensor

GRAY_FRAME = Sensor(size=(120, 160), exposure=0.5).capture(Finger(1), 0)


def convert_to_bit_depth(frame, bit_depth):
    return np.rint(frame * ((2**bit_depth - 1) / 255)).astype(np.uint16)


@pytest.mark.parametrize("file_name", ["a.BMP", "ä 指.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_read_image_decodes_lossless_formats(tmp_path, file_name, mode):
    Image.fromarray(GRAY_FRAME).convert(mode).save(tmp_path / file_name)
    assert np.array_equal(read_image(tmp_path / file_name), GRAY_FRAME)


@pytest.mark.parametrize("mode", ["P", "RGBA", "LA"])
def test_read_image_converts_palette_and_alpha(tmp_path, mode):
    Image.fromarray(GRAY_FRAME).convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), GRAY_FRAME)


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize("file_name", ["a.png", "a.tif", "a.pgm"])
def test_read_image_infers_bit_depth(tmp_path, bit_depth, file_name):
    cv2.imwrite(str(tmp_path / file_name), convert_to_bit_depth(GRAY_FRAME, bit_depth))
    assert np.array_equal(read_image(tmp_path / file_name), GRAY_FRAME)


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
@pytest.mark.parametrize(("file_name", "channel_count"), [("a.png", 3), ("a.png", 4), ("a.tif", 3), ("a.ppm", 3)])
def test_read_image_infers_bit_depth_of_color_image(tmp_path, bit_depth, file_name, channel_count):
    channels = [convert_to_bit_depth(GRAY_FRAME, bit_depth)] * 3 + [np.full(GRAY_FRAME.shape, 65535, np.uint16)]
    cv2.imwrite(str(tmp_path / file_name), np.dstack(channels[:channel_count]))
    assert np.array_equal(read_image(tmp_path / file_name), GRAY_FRAME)


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
@pytest.mark.parametrize("mode", ["L", "RGB", "I;16"])
@pytest.mark.parametrize(("file_name", "compression"), [("a.tif", "raw"), ("a.tif", "tiff_lzw"), ("a.png", None)])
def test_read_image_applies_orientation(tmp_path, orientation, quarter_turns, mode, file_name, compression):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(np.rot90(GRAY_FRAME, quarter_turns)).convert(mode)
    image.save(tmp_path / file_name, exif=exif, compression=compression)
    assert np.array_equal(read_image(tmp_path / file_name), GRAY_FRAME)


@pytest.mark.parametrize("shape", [(32, 40_000), (40_000, 32)])
def test_downscale_frame_rejects_excessive_side_length(shape):
    with pytest.raises(InvalidInputError, match="32 to 16,384 pixels per side"):
        downscale_frame(np.zeros(shape, np.uint8))


def test_read_image_error_names_file_and_cause(tmp_path):
    Image.fromarray(GRAY_FRAME).save(tmp_path / "valid.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "valid.png").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("hello")
    Image.new("1", (5000, 5000)).save(tmp_path / "oversized.png")
    expected_messages = {
        "truncated.png": "not a valid image",
        "text.png": "not a valid image",
        "oversized.png": "scale it down",
        "missing.png": "no such file",
    }
    for file_name, expected_message in expected_messages.items():
        with pytest.raises(InvalidInputError, match=f"{file_name}.*{expected_message}"):
            read_image(tmp_path / file_name)


@pytest.mark.parametrize("bit_depth", [10, 12, 16])
def test_convert_to_gray_infers_bit_depth(bit_depth):
    assert np.array_equal(convert_to_gray(convert_to_bit_depth(GRAY_FRAME, bit_depth)), GRAY_FRAME)


def test_convert_to_gray_ignores_hot_pixel():
    frame = convert_to_bit_depth(GRAY_FRAME, 10)
    frame[0, 0] = 65535
    assert np.array_equal(convert_to_gray(frame)[1:], GRAY_FRAME[1:])


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(GRAY_FRAME[..., None], id="one_channel"),
        pytest.param(np.dstack([GRAY_FRAME] * 3), id="bgr"),
        pytest.param(np.dstack([GRAY_FRAME] * 3 + [np.full_like(GRAY_FRAME, 255)]), id="bgra"),
        pytest.param(np.asfortranarray(GRAY_FRAME), id="fortran_order"),
        pytest.param(np.repeat(GRAY_FRAME, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(np.frombuffer(GRAY_FRAME.tobytes(), np.uint8).reshape(GRAY_FRAME.shape), id="read_only"),
        pytest.param(GRAY_FRAME / 255, id="normalized"),
        pytest.param(GRAY_FRAME.astype(np.float32), id="float32"),
        pytest.param(GRAY_FRAME.astype(np.int64), id="int64"),
    ],
)
def test_convert_to_gray_accepts_layouts_and_dtypes(frame):
    assert np.array_equal(convert_to_gray(frame), GRAY_FRAME)


@pytest.mark.parametrize("frame", [None, "a.png", np.zeros(99), np.zeros((9, 9)), np.zeros((64, 64, 2))])
def test_convert_to_gray_rejects_invalid_input(frame):
    with pytest.raises(InvalidInputError):
        convert_to_gray(frame)


@given(st.integers(32, 1500), st.integers(32, 1500))
def test_downscale_frame_is_bounded_and_idempotent(height, width):
    downscaled_frame = downscale_frame(np.full((height, width), 7, np.uint8))
    assert downscaled_frame.size <= MAX_DOWNSCALED_PIXEL_COUNT
    assert np.array_equal(downscale_frame(downscaled_frame), downscaled_frame)
