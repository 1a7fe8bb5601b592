"""Decoding a picture into what a person sees when they open it: upright, in sRGB, on a background."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageChops, ImageCms, PngImagePlugin, UnidentifiedImageError

from tinct_core.data.buckets import Size

pillow_heif.register_heif_opener()

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".heic", ".heif", ".avif", ".tif", ".tiff", ".bmp"}
# The content decides, not the suffix. Pillow's other readers stay out of reach: one runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
MAX_PIXELS = 250_000_000
LARGE_PIXELS = 50_000_000
_LARGE = threading.Lock()  # One such picture at a time, so that scanning needs little more memory than the largest.
GLANCE = 256
UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = {UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}

Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is below a 200-megapixel phone's; `_opened` applies ours.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors store megabytes of history there.


class BadPicture(Exception):
    """Says why, in words that follow the file's name."""


def decode(path: Path, background: str = "white") -> Image.Image:
    with _opened(path) as image:
        return _on_background(image, background)


def decode_small(path: Path, side: int) -> Image.Image:
    """What `decode` gives, scaled down to fit a square."""
    with _opened(path) as image:
        image.draft(None, (side, side))
        with _LARGE if image.width * image.height > LARGE_PIXELS else nullcontext():
            small = _on_background(image, "white")
            small.thumbnail((side, side), Image.Resampling.LANCZOS)
    small.info.clear()  # A writer would copy the original's comment, orientation or profile.
    return small


def decode_mask(path: Path) -> Image.Image:
    """White counts, and black or transparent does not. So does any full colour: kohya's masks are often red."""
    return reduce(ImageChops.lighter, decode(path, "black").split())


def decode_alpha(path: Path) -> Image.Image:
    with _opened(path) as image:
        colour, alpha = _as_seen(_upright(image))
    return alpha or Image.new("L", colour.size, 255)


def glance(path: Path) -> tuple[Size, Image.Image]:
    """Reads the whole file, as `decode` would. Gives its upright size, and only a small RGBA square of it."""
    with _opened(path) as image:
        stated = Size(*image.size)
        image.draft(None, (GLANCE, GLANCE))  # A JPEG then decodes several times faster.
        with _LARGE if image.width * image.height > LARGE_PIXELS else nullcontext():
            drafted = image.size != stated
            image.load()
            size = stated if drafted else Size(*image.size)
            turn, small = _turn(image), image.resize((GLANCE, GLANCE), Image.Resampling.NEAREST)
            image.close()
        colour, alpha = _as_seen(small if turn is None else small.transpose(turn))
    colour.putalpha(alpha or 255)
    return Size(size.height, size.width) if turn in SIDEWAYS else size, colour


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadPicture(f"has more than {MAX_PIXELS // 10**6} megapixels; scale it down")
            yield image
    except BadPicture:
        raise
    except UnidentifiedImageError:
        raise BadPicture("is not a picture that Tinct can read; replace or remove it") from None
    except Exception as error:  # The decoders raise errors of every kind.
        cause = getattr(error, "strerror", None) or error
        raise BadPicture(f"is damaged or unreadable ({cause}); replace or remove it") from None


def _turn(loaded: Image.Image) -> Image.Transpose | None:
    # Not ImageOps.exif_transpose: it writes all tags anew, and fails on the odd ones that cameras leave.
    return UPRIGHT.get(loaded.getexif().get(ExifTags.Base.Orientation))


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # First, since a TIFF turns itself upright as it loads.
    turn = _turn(image)
    return image if turn is None else image.transpose(turn)


def _on_background(image: Image.Image, background: str) -> Image.Image:
    colour, alpha = _as_seen(_upright(image))
    return colour if alpha is None else Image.composite(colour, Image.new("RGB", colour.size, background), alpha)


def _as_seen(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Its colours in sRGB, and its alpha channel if it has one."""
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise BadPicture("has 32-bit samples, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        image = Image.fromarray((np.asarray(image) / np.float32(257)).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    return _to_srgb(image, profile), alpha


def _to_srgb(image: Image.Image, embedded: bytes | None) -> Image.Image:
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L", "1": "L"}.get(image.mode, "RGB")
    image = image.convert("RGBA" if image.mode in ("P", "PA") else mode).convert(mode)
    if embedded:
        # Viewers ignore a profile that is damaged, or that is for other channels than the picture has.
        with suppress(OSError, ImageCms.PyCMSError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB").apply(image)
    return image.convert("RGB")
