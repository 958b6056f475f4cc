"""Reads the small text files that people write by hand."""

import io
import json
import os

from .._engine import OptionError


def read(path: str | os.PathLike[str], limit_kib: int) -> str:
    """Takes UTF-8, 16 or 32, with or without a byte-order mark, and any line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read((limit_kib << 10) + 1)
        if len(data) > limit_kib << 10:
            raise OptionError(f"{path} is over the limit of {limit_kib} KiB; is it the right file?")
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise OptionError(f"cannot read {path}: {error}; save it as UTF-8 text") from None
