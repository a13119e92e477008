"""How the cost of keeping --val-data out of --data grows with the number of files.

Each case takes the number of training files, has a tenth as many for validation, and gives the CPU seconds. Half of
those are copies of training files. All files are of one size, so that sizes tell nothing. For ten times the files, a
linear cost has a ratio of about 10.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from PIL import Image

from zoo.data.finding import find_files
from zoo.data.formats.base import Reading
from zoo.data.labelled import ImageSet

CLASSES = 2
FACTOR = 10


def text_files(size: int) -> float:
    def keep_apart(data: Path, validation: Path) -> int:
        return len(find_files(data, Reading(), find_files(validation, Reading()).paths).paths)

    return _seconds(size, ".txt", lambda number: f"Document {number:12}".encode(), keep_apart)


def image_files(size: int) -> float:
    """The first start, which hashes every image."""
    return _seconds(size, ".bmp", _bitmap, _images_apart)


def image_files_again(size: int) -> float:
    """A later start, which finds the hashes in the cache."""
    return _seconds(size, ".bmp", _bitmap, _images_apart, starts=2)


CASES = (text_files, image_files, image_files_again)


def _images_apart(data: Path, validation: Path) -> int:
    return len(ImageSet.open(data).apart_from(ImageSet.open(validation)).labels)


def _bitmap(number: int) -> bytes:
    out = io.BytesIO()
    Image.new("RGB", (8, 8), number).save(out, "BMP")
    return out.getvalue()


def _seconds(
    size: int, suffix: str, content: Callable[[int], bytes], keep_apart: Callable[[Path, Path], int], starts: int = 1
) -> float:
    """Of the last start."""
    copies = size // 20
    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, ZOO_CACHE=f"{root}/cache"):
        data = Path(root, "a")
        validation = Path(root, "b")
        for folder, numbers in ((data, range(size)), (validation, range(size - copies, size + copies))):
            for number in numbers:
                path = folder / str(number % CLASSES) / f"{number}{suffix}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content(number))
        for _ in range(starts):
            start = time.process_time()
            left = keep_apart(data, validation)
            seconds = time.process_time() - start
    if left != size - copies:
        raise SystemExit(f"{left} of {size} files are left for training, and {size - copies} should be.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4000, help="training files at the smaller size")
    parser.add_argument("--tiny", action="store_true", help="100 files, which takes a few seconds")
    options = parser.parse_args()
    size = 100 if options.tiny else options.size
    for case in CASES:
        small = case(size)
        large = case(FACTOR * size)
        times = f"{small:.3f} s for {size:,} files, {large:.3f} s for {FACTOR * size:,}"
        print(f"{case.__name__}: {times}; ratio {large / small:.1f}")


if __name__ == "__main__":
    main()
