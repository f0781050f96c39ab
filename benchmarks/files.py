"""Writers of test loops in each input format."""

import numpy as np
import pydicom
import SimpleITK
from PIL import Image
from pydicom.uid import RLELossless

from echotorch.bench.files import add_ecg_strip, write_jpeg_dicom
from echotorch.io.dicom_writer import write_dicom
from echotorch.io.video import write_video


def save_cine(path, cine):
    """Write ``cine`` to ``path`` in the format of its suffix: one handled below, or one of SimpleITK's."""
    colours = (
        add_ecg_strip(cine) if path.name.endswith(("ecg.mp4", "rgb.dcm")) else np.stack([cine.frames] * 3, -1)
    )
    if path.name.endswith("jpeg.dcm"):
        write_jpeg_dicom(path, cine, cine.frames if path.name.endswith("grey-jpeg.dcm") else colours)
    elif path.suffix == ".dcm":
        write_dicom(path, cine)
        if path.name.endswith(("rgb.dcm", "rle.dcm")):
            data = pydicom.dcmread(path)
            data.set_pixel_data(colours, "RGB", 8) if "rgb" in path.name else data.compress(RLELossless)
            data.save_as(path)
    elif path.suffix == ".mp4":
        write_video(path, colours, 25)
    elif path.suffix == ".gif":
        first, *rest = map(Image.fromarray, cine.frames)
        first.save(path, save_all=True, append_images=rest, optimize=False)
    elif path.suffix == ".npy":
        np.save(path, cine.frames)
    else:
        image = SimpleITK.GetImageFromArray(cine.frames)
        image.SetSpacing((*cine.spacing, 1))
        SimpleITK.WriteImage(image, path)
