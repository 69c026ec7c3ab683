"""Reading a picture as an image viewer shows it, in any mode, depth, colour space and orientation."""

import io
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

_TURNED = (5, 6, 7, 8)  # the orientations in which a camera has swapped the sides


def read_picture(file: IO[bytes]) -> Image.Image:
    """Upright and in sRGB: RGBA if it has transparency, and otherwise RGB."""
    opened = Image.open(file)
    opened.load()  # Pillow turns a TIFF as it loads it.
    picture = _with_eight_bits(ImageOps.exif_transpose(opened))
    alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
    colours = _in_srgb(picture, opened.info.get("icc_profile"))
    if alpha is not None:
        colours.putalpha(alpha)
    return colours


def shown_size(file: IO[bytes]) -> tuple[int, int]:
    """The width and height that `read_picture` would give, from the header."""
    picture = Image.open(file)
    is_turned = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation) in _TURNED
    return (picture.height, picture.width) if is_turned else picture.size


def on_white(picture: Image.Image) -> Image.Image:
    """What lies under a transparent pixel is left over from editing, and nobody has seen it."""
    if picture.mode == "RGB":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def clear_part(picture: Image.Image) -> Image.Image | None:
    """A mask that is white where the picture is transparent, or None if none of it is more than half so."""
    if picture.mode != "RGBA" or np.asarray(alpha := picture.getchannel("A")).min() >= 128:
        return None
    return ImageOps.invert(alpha)


def as_mask(picture: Image.Image) -> Image.Image:
    """White where the result is to be drawn. A user paints that part white, or erases it."""
    if (clear := clear_part(picture)) is None:
        return picture.convert("RGB")
    visible = np.asarray(picture.convert("L"))[np.asarray(clear) < 128]
    is_painted = visible.size and visible.min() >= 128  # White strokes on an empty layer.
    return (ImageOps.invert(clear) if is_painted else clear).convert("RGB")


def _with_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip a deep grey picture at 255, which leaves it nearly all white."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    levels = np.asarray(picture, np.float32)
    white = 1 if picture.mode == "F" and levels.max() <= 1 else 255 if picture.mode == "F" else 65535
    return Image.fromarray((levels * (255 / white)).clip(0, 255).round().astype(np.uint8))


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    mode = "CMYK" if picture.mode == "CMYK" else "L" if picture.mode in ("1", "L", "LA") else "RGB"
    # By way of RGBA, since Pillow warns of a palette whose transparency would be lost.
    colours = (picture.convert("RGBA") if picture.has_transparency_data else picture).convert(mode)
    with suppress(ImageCms.PyCMSError, OSError):  # Viewers, too, pass over a profile that is damaged or does not fit.
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        if own is not None and not ImageCms.getProfileDescription(own).startswith("sRGB"):
            colours = (
                ImageCms.profileToProfile(colours, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or colours
            )
    return colours.convert("RGB")
