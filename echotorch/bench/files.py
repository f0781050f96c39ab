"""Simulated loops as the JPEG DICOM files that scanners export."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine


def add_ecg_strip(cine: Cine) -> NDArray[np.uint8]:
    """Return RGB frames (T, H, W, 3) with a green strip near the bottom, as most scanners' screens have."""
    frames = np.stack([cine.frames] * 3, -1)
    frames[:, -20:-17, 40:-40] = (0, 200, 120)
    return frames


def write_jpeg_dicom(path: Path, cine: Cine, frames: NDArray[np.uint8], **tags: Any) -> None:
    """Write RGB ``frames`` as YBR 4:2:2, or grey ones, with the header of ``cine`` and further ``tags``."""
    import pydicom
    from PIL import Image
    from pydicom.encaps import encapsulate

    from echotorch.io.dicom_writer import write_dicom

    write_dicom(path, cine)
    data, streams = pydicom.dcmread(path), [BytesIO() for _ in frames]
    for frame, stream in zip(frames, streams, strict=True):
        Image.fromarray(frame).save(stream, "JPEG", quality=90, subsampling="4:2:2")
    data.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    if frames.ndim == 4:
        data.SamplesPerPixel, data.PhotometricInterpretation, data.PlanarConfiguration = 3, "YBR_FULL_422", 0
    data.PixelData = encapsulate([stream.getvalue() for stream in streams])
    for keyword, value in tags.items():
        setattr(data, keyword, value)
    data.save_as(path)
