"""Decoding a picture into what a person sees when they open it: upright, in sRGB, on white."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

pillow_heif.register_heif_opener()

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".tif", ".tiff", ".bmp"}
# The content decides, not the suffix. Pillow's other readers stay out of reach: one runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
MAX_PIXELS = 250_000_000
BACKGROUND = "white"
UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a 200-megapixel phone's; `decode` applies ours.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors store megabytes of history there.


class BadPicture(Exception):
    """Says why, in words that follow the file's name."""


def decode(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadPicture(f"has more than {MAX_PIXELS // 10**6} megapixels; scale it down")
            image.load()  # First, since a TIFF turns itself upright as it loads.
            # Not ImageOps.exif_transpose: it writes all tags anew, and fails on the odd ones that cameras leave.
            turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
            return _as_seen(image if turn is None else image.transpose(turn))
    except BadPicture:
        raise
    except UnidentifiedImageError:
        raise BadPicture("is not a picture that Tinct can read; replace or remove it") from None
    except Exception as error:  # The decoders raise errors of every kind.
        cause = getattr(error, "strerror", None) or error
        raise BadPicture(f"is damaged or unreadable ({cause}); replace or remove it") from None


def _as_seen(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise BadPicture("has 32-bit samples, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colour = _to_srgb(image, profile)
    if alpha is None:
        return colour
    return Image.composite(colour, Image.new("RGB", image.size, BACKGROUND), alpha)


def _to_srgb(image: Image.Image, embedded: bytes | None) -> Image.Image:
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L", "1": "L"}.get(image.mode, "RGB")
    image = image.convert("RGBA" if image.mode in ("P", "PA") else mode).convert(mode)
    if embedded:
        # Viewers ignore a profile that is damaged, or that is for other channels than the picture has.
        with suppress(OSError, ImageCms.PyCMSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB").apply(image)
    return image.convert("RGB")
