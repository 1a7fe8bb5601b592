"""Decoding a picture into what a person sees when they open it: upright, in sRGB, on white."""

import io
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

pillow_heif.register_heif_opener()

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".tif", ".tiff", ".bmp"}
# The content decides, not the suffix. Pillow's other readers stay out of reach: one runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
MAX_PIXELS = 250_000_000
BACKGROUND = "white"

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a 200-megapixel phone's; `decode` applies ours.


class BadPicture(Exception):
    """Says why, in words that follow the file's name."""


def decode(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadPicture(f"has more than {MAX_PIXELS // 10**6} megapixels; scale it down")
            return _as_seen(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise BadPicture("is not a picture that Tinct can read; replace or remove it") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, ImageCms.PyCMSError) as error:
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
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        # Editors leave an RGB profile on a picture that they turned grey, and viewers ignore it.
        if profile.profile.xcolor_space.strip() == mode.replace("L", "GRAY"):
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB").apply(image)
    return image.convert("RGB")
