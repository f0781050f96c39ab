"""The label volume and the preview that ``echotorch cluster`` writes."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from echotorch.core.cine import Cine
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.features.clustering import Clustering
from echotorch.io.atomic import write_all_atomically
from echotorch.io.masks import write_masks
from echotorch.io.reader_utils import PathArgument
from echotorch.io.video import write_video
from echotorch.report.export import compute_playback_rate

_DARKEST_CLUSTER_COLOUR, _BRIGHTEST_CLUSTER_COLOUR = (255, 64, 48), (64, 200, 255)
_OPACITY = 0.3


def _render_clusters(
    grey: NDArray[np.uint8], labels: NDArray[np.uint8], cluster_count: int, aspect: float
) -> NDArray[np.uint8]:
    """Return ``grey`` (H, W) tinted by ``labels`` (H, W), as RGB with square pixels. Label 0 is black."""
    colours = np.linspace(_DARKEST_CLUSTER_COLOUR, _BRIGHTEST_CLUSTER_COLOUR, cluster_count)
    palette = np.concatenate([np.zeros((1, 3)), colours]).astype(np.uint8)
    label_image = Image.fromarray(labels)
    label_image.putpalette(palette.tobytes())
    grey_image = Image.fromarray(grey * (labels > 0))
    image = Image.blend(grey_image.convert("RGB"), label_image.convert("RGB"), _OPACITY)
    # Shrink one axis instead of stretching the other, so that the image is no larger than the frame.
    size = round(image.width / max(aspect, 1)), round(image.height * min(aspect, 1))
    return np.asarray(image.resize((max(size[0], 1), max(size[1], 1)), Image.Resampling.NEAREST))


def write_clusters(
    output_directory: PathArgument,
    cine: Cine,
    result: Clustering,
    source: PathArgument,
    first_frame: int = 0,
    progress: Progress = iter_without_progress,
) -> tuple[str, str]:
    """Write the cluster labels and their preview atomically, and return the two file names.

    Args:
        output_directory: created if it does not exist.
        cine: the clustered loop.
        result: its clustering.
        source: the loop's file, which gives the labels' geometry and is never overwritten.
        first_frame: index in ``source`` of the cine's first frame.
        progress: wraps the iteration over frames.
    """
    labels = result.labels
    file_names = "labels.nii.gz", "clusters.mp4" if len(labels) > 1 else "clusters.png"
    with write_all_atomically(output_directory, file_names, [source]) as (masks_path, preview_path):
        write_masks(masks_path, labels, cine, source, first_frame)
        images = (
            _render_clusters(cine.frames[frame], labels[frame], len(result.centroids), cine.aspect)
            for frame in progress(range(len(labels)), "Drawing")
        )
        if len(labels) > 1:
            write_video(preview_path, images, compute_playback_rate(cine))
        else:
            Image.fromarray(next(images)).save(preview_path)
    return file_names
