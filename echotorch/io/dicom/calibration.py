"""Pixel spacing and 3D-volume detection from a DICOM header."""

from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from echotorch.io.dicom.tags import get_functional_group, get_numeric_values

if TYPE_CHECKING:
    from pydicom import Dataset

# Codes of the US Region Calibration module (PS3.3 C.8.5.5).
FORMAT_2D, TISSUE, COLOUR_FLOW, CENTIMETRES = 1, 1, 2, 3
_ENHANCED_US_VOLUME = "1.2.840.10008.5.1.4.1.1.6.2"
_SLICE_LOCATION_VECTOR = 0x00182005


class Scales(NamedTuple):
    """The distinct pixel sizes (x, y) in mm, `Cine.regions`, and why any size was ignored."""

    sizes: tuple[tuple[float, float], ...] = ()
    regions: tuple[tuple[int, int, int, int], ...] = ()
    notes: tuple[str, ...] = ()


def _list_regions(header: "Dataset") -> list["Dataset"]:
    return list(header.get("SequenceOfUltrasoundRegions") or ())


def may_show_flow(header: "Dataset") -> bool:
    """Return false if ``header`` declares that the image has no colour flow."""
    data_types = [region.get("RegionDataType") for region in _list_regions(header)]
    return COLOUR_FLOW in data_types or bool(header.get("UltrasoundColorDataPresent", not data_types))


def _find_distinct_spacings(sizes: list[tuple[float, float]]) -> tuple[tuple[float, float], ...]:
    """Return the first of ``sizes``, followed by the first that differs from it, if any."""
    others = (size for size in dict.fromkeys(sizes) if not np.allclose(size, sizes[0], rtol=1e-3))
    return (*sizes[:1], *islice(others, 1))


def read_scales(header: "Dataset") -> Scales:
    """Read the spacing from the ultrasound regions of ``header``, its functional groups, or PixelSpacing."""
    sizes, boxes, has_tissue_region = [], [], False
    for region in _list_regions(header):
        deltas = np.abs(
            [*get_numeric_values(region, "PhysicalDeltaX"), *get_numeric_values(region, "PhysicalDeltaY")]
        )
        if (
            region.get("RegionSpatialFormat") != FORMAT_2D
            or region.get("RegionDataType") not in (TISSUE, COLOUR_FLOW)
            or region.get("PhysicalUnitsXDirection") != CENTIMETRES
            or region.get("PhysicalUnitsYDirection") != CENTIMETRES
            or np.count_nonzero(deltas) != 2
        ):
            continue
        left, top, right, bottom = (
            int(region.get(f"RegionLocation{edge}") or 0) for edge in ("MinX0", "MinY0", "MaxX1", "MaxY1")
        )
        if right > header.Columns or bottom > header.Rows:
            note = (
                f"the calibration is ignored: its region reaches ({right}, {bottom}) in an image of "
                f"{header.Columns} x {header.Rows}, so the file was resized or cropped"
            )
            return Scales(notes=(note,))
        sizes.append((10 * float(deltas[0]), 10 * float(deltas[1])))
        boxes.append((left, top, right, bottom))
        # A colour box alone does not give the extent of the underlying image.
        has_tissue_region |= region.RegionDataType == TISSUE and right > left and bottom > top
    if sizes:
        return Scales(_find_distinct_spacings(sizes), tuple(boxes) if has_tissue_region else ())
    for dataset in get_functional_group(header, "PixelMeasuresSequence") or [header]:
        row_column_spacing = get_numeric_values(dataset, "PixelSpacing")
        if (
            len(row_column_spacing) == 2
            and (row_column_spacing > 0).all()
            and (row_column_spacing != 1).any()
        ):
            sizes.append((float(row_column_spacing[1]), float(row_column_spacing[0])))
    if len(distinct := _find_distinct_spacings(sizes)) > 1:
        return Scales(notes=("the calibration is ignored: it changes from frame to frame",))
    return Scales(distinct)


def read_aspect(header: "Dataset") -> float:
    """Return the pixel height over width from ``header``; 1 if absent or invalid."""
    sides = get_numeric_values(header, "PixelAspectRatio")
    return float(sides[0] / sides[1]) if len(sides) == 2 and (sides > 0).all() else 1.0


def is_volume(header: "Dataset") -> bool:
    """Return whether the frames of ``header`` are slices at different positions."""
    for group, keyword in (
        ("PlanePositionVolumeSequence", "ImagePositionVolume"),
        ("PlanePositionSequence", "ImagePositionPatient"),
    ):
        if positions := {
            tuple(get_numeric_values(item, keyword)) for item in get_functional_group(header, group)
        }:
            return len(positions) > 1
    # Philips's Cartesian export counts volumes in NumberOfFrames, and their slices in a private tag.
    return (
        "Philips3D" in header.private_creators(0x3001)
        or header.get("SOPClassUID") == _ENHANCED_US_VOLUME
        or str(header.get("DimensionOrganizationType")).startswith("3D")
        or _SLICE_LOCATION_VECTOR in get_numeric_values(header, "FrameIncrementPointer")
    )
