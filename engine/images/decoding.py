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
_FORMATS = ("JPEG", "PNG", "WEBP")


def from_base64(text: str, label: str) -> bytes:
    """Of a data URI, or of bare Base64 in either alphabet."""
    if re.match(r"\s*[a-z][a-z0-9+.-]{1,20}://", text, re.IGNORECASE):
        raise InvalidInput(f"{label} is a URL, and the server fetches nothing. Send the file as a data URI.")
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", b"-_")
    except ValueError:
        raise InvalidInput(f"{label} is not Base64. Send the file as a data URI.") from None


def decode(content: bytes, label: str, how: Preprocessing, max_pixels: int = MOST_PIXELS) -> Array:
    """Bytes of the shape [height, width, 3]."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = (
        f"{label} has more than {max_pixels:,} pixels (the server's --max-image-pixels). Scale it down."
    )
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)  # This reads only the header.
        if image.width * image.height > max_pixels:
            raise TooLarge(too_large)
        ImageOps.exif_transpose(image, in_place=True)
        image = _in_rgb(image)
        # Scaling only the part that is kept gives the same pixels, and a narrow strip cannot become vast.
        return np.asarray(image.resize(how.size[::-1], how.resample, how.box(image.height, image.width)))
    except (EngineError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLarge(too_large) from None
    except UnidentifiedImageError:
        raise InvalidInput(f"{label} is not a JPEG, PNG or WebP file, or its header is damaged.") from None
    except Exception as error:  # Pillow reports damage with every kind of exception.
        raise InvalidInput(f"{label} is damaged: {error!s:.200}.") from None


def _in_rgb(image: "Image") -> "Image":
    """Alpha is dropped, as the libraries that trained the models drop it."""
    from PIL.Image import fromarray

    if image.mode.startswith("I"):  # Converting 16 bits would clip them, and leave the image white.
        image = fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")
