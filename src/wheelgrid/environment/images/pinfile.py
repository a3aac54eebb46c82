"""The committed file that pins a matrix's image tags to digests."""

from pathlib import Path

from wheelgrid.model.stored import Document


class ImagePins(Document):
    # NAME@DIGEST, by the tag as the matrix resolves it.
    images: dict[str, str] = {}


def pin_file_of(matrix_file: Path) -> Path:
    """The path of a matrix file's pin file."""
    stem = "wheelgrid" if matrix_file.name == "pyproject.toml" else matrix_file.stem
    return matrix_file.with_name(f"{stem}.images.json")


def read_image_pins(matrix_file: Path) -> dict[str, str]:
    """The pinned digest of each tag; empty where there is no pin file."""
    path = pin_file_of(matrix_file)
    return ImagePins.read(path).images if path.is_file() else {}
