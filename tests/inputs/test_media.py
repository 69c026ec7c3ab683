"""Pictures, masks and videos as cameras and editors save them."""

import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.tiny.parts import half_mask, picture
from wrapper.inputs.media import read_inputs, size_of

GREY = np.arange(32 * 48).reshape(32, 48) % 256
SHOWN = np.stack([GREY] * 3, -1)


def read(path, name="image", with_alpha=False):
    content = read_inputs({name: [str(path)]}, None, None, with_alpha)[name]
    first = content[0] if name == "video" else content
    assert size_of(name, str(path)) == first.size
    return np.asarray(first).astype(int)


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("16 bits.png", (GREY * 257).astype(np.uint16)),
        ("16 bits.tif", (GREY * 257).astype(">u2")),
        ("16 bits.pgm", (GREY * 257).astype(np.uint16)),
        ("float.tif", (GREY / 255).astype(np.float32)),
        ("grey.png", GREY.astype(np.uint8)),
    ],
)
@pytest.mark.parametrize("argument", ["image", "mask_image"])
def test_any_depth(name, levels, argument, tmp_path):
    Image.fromarray(levels).save(tmp_path / name)
    assert (read(tmp_path / name, argument) == SHOWN).all()


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, 180), (6, 90), (8, 270)])
def test_any_orientation(suffix, orientation, stored, tmp_path):
    exif, upright = Image.Exif(), half_mask(32, 48).convert("RGB")
    exif[274] = orientation
    upright.rotate(stored, expand=True).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.abs(read(tmp_path / f"a.{suffix}") - upright).max() <= 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_lies_under_a_transparent_part_is_not_seen(mode, tmp_path):
    clear = Image.new("RGBA", (48, 32), "black")
    clear.putalpha(half_mask(32, 48))
    (clear.quantize() if mode == "P" else clear.convert(mode)).save(tmp_path / "a.png")
    erased = 255 - np.asarray(half_mask(32, 48))[..., None]
    assert (read(tmp_path / "a.png") == erased).all() and (read(tmp_path / "a.png", "mask_image") == erased).all()
    assert (read(tmp_path / "a.png", with_alpha=True)[..., 3:] == 255 - erased).all()


def test_a_mask_that_is_painted_white_on_an_empty_layer(tmp_path):
    strokes = Image.new("RGBA", (48, 32), "white")
    strokes.putalpha(half_mask(32, 48))
    strokes.save(tmp_path / "a.png")
    assert (read(tmp_path / "a.png", "mask_image")[..., 0] == half_mask(32, 48)).all()


def test_a_colour_profile_is_applied_unless_it_is_damaged(tmp_path):
    srgb, photo = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), picture(32, 48)
    swapped = srgb.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, expected in ((swapped, np.asarray(photo)[..., ::-1]), (srgb, photo), (b"damaged", photo)):
        photo.save(tmp_path / "a.png", icc_profile=profile)
        assert np.abs(read(tmp_path / "a.png") - expected).max() <= (profile is swapped) * 2


def test_cmyk(tmp_path):
    Image.new("RGB", (48, 32), (32, 176, 64)).convert("CMYK").save(tmp_path / "a.jpg")
    assert np.abs(read(tmp_path / "a.jpg") - (32, 176, 64)).max() <= 2


def write_video(path, levels, matrix, **tags):
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 8, {"crf": "0", **tags}, width=levels.shape[1], height=levels.shape[0])
        frame = av.VideoFrame.from_ndarray(levels.astype(np.uint8), "rgb24").reformat(
            format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG"
        )
        untagged = av.VideoFrame.from_ndarray(frame.to_ndarray(), "yuv420p")
        video.mux([*stream.encode(untagged), *stream.encode()])


@pytest.mark.parametrize(
    ("height", "matrix", "tags"),
    [
        (720, "ITU709", {}),
        (32, "ITU601", {}),
        (32, "ITU709", {"colorspace": "bt709"}),
        (720, "ITU601", {"colorspace": "smpte170m"}),
    ],
)
def test_a_videos_colours_are_read_as_a_player_does(height, matrix, tags, tmp_path):
    write_video(tmp_path / "a.mp4", np.full((height, 48, 3), (32, 176, 64)), matrix, **tags)
    assert np.abs(read(tmp_path / "a.mp4", "video") - (32, 176, 64)).max() <= 3


def test_a_phones_video_is_turned_upright(tmp_path):
    upright = half_mask(48, 32).convert("RGB")
    write_video(path := tmp_path / "a.mp4", np.asarray(upright.rotate(90, expand=True)), "ITU601")
    same, turned = (struct.pack(">9i", a, b, 0, -b, a, 0, 0, 0, 1 << 30) for a, b in ((1 << 16, 0), (0, 1 << 16)))
    start, _, end = path.read_bytes().rpartition(same)  # The last matrix is the track's.
    path.write_bytes(start + turned + end)
    assert np.abs(read(path, "video") - upright).max() <= 3
