"""From an image as a user has it to the pixels that a model sees."""

import base64
import io
import re
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import EngineError, InvalidInput, TooLarge
from engine.images.preprocessing import Preprocessing
from engine.ir.dtypes import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 50_000_000
_LONGEST_SHAPE = 16
_FORMATS = ("JPEG", "PNG", "WEBP")
_ORIENTATION = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def from_base64(text: str, label: str) -> bytes:
    """Of a data URI, or of bare Base64 in either alphabet."""
    if re.match(r"\s*[a-z][a-z0-9+.-]{1,20}://", text, re.IGNORECASE):
        raise InvalidInput(f"{label} is a URL, and the server fetches nothing. Send the file as a data URI.")
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    alphabet = b"-_" if "-" in text or "_" in text else None
    try:
        return base64.b64decode(text + "==", alphabet)  # It skips white space, and padding that is too much.
    except ValueError:
        raise InvalidInput(f"{label} is not Base64. Send the file as a data URI.") from None


def decode(content: bytes, label: str, how: Preprocessing, max_pixels: int = MOST_PIXELS) -> Array:
    """Bytes of the shape [height, width, 3]."""
    from PIL import Image, UnidentifiedImageError

    too_large = (
        f"{label} has more than {max_pixels:,} pixels (the server's --max-image-pixels). Scale it down."
    )
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)  # This reads only the header.
        if image.width * image.height > max_pixels:
            raise TooLarge(too_large)
        return np.asarray(_framed(_in_rgb(_upright(image)), how))
    except (EngineError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLarge(too_large) from None
    except UnidentifiedImageError:
        raise InvalidInput(f"{label} is not a JPEG, PNG or WebP file, or its header is damaged.") from None
    except Exception as error:  # Pillow reports damage with every kind of exception.
        raise InvalidInput(f"{label} is damaged: {error!s:.200}.") from None


def _upright(image: "Image") -> "Image":
    """Pillow's `exif_transpose` also writes the other tags anew, and fails on any that a camera got wrong."""
    from PIL.Image import Transpose

    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except Exception:  # Viewers show such a picture as it is stored.
        return image
    return image.transpose(Transpose[turn]) if turn else image


def _framed(image: "Image", how: Preprocessing) -> "Image":
    scaled, kept = how.frame(image.height, image.width)
    if max(scaled) <= _LONGEST_SHAPE * min(scaled):
        return image.resize(scaled, how.resample).crop(kept)
    # A narrow strip would become vast, so only the part that is kept is scaled. That may round a little otherwise.
    left, top, right, bottom = (
        edge * side / whole for edge, side, whole in zip(kept, image.size * 2, scaled * 2, strict=True)
    )
    return image.resize(how.size[::-1], how.resample, (left, top, right, bottom))


def _in_rgb(image: "Image") -> "Image":
    """Alpha is dropped, as the libraries that trained the models drop it."""
    from PIL.Image import fromarray

    if image.mode.startswith("I"):  # Converting 16 bits would clip them, and leave the image white.
        image = fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")
