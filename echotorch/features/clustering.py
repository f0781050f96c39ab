"""Blood and tissue without a model: k-means on Radon descriptors (Gondle, 5.3.2)."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.devices import resolve_device
from echotorch.core.errors import InputError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.validation import validate_int
from echotorch.features.descriptors import validate_patch_options
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.preprocessing.sector import find_sector, select_evenly_spaced_frames
from echotorch_kernels import kmeans, radon

_SAMPLE_FRAME_COUNT, _SAMPLE_POINT_COUNT = 32, 1 << 16  # that the centroids are fitted to
RESTARTS = 12  # one seeding often splits a large speckled region and misses a small dark one
_CPU_CHUNK_PIXELS, _GPU_CHUNK_PIXELS = 1 << 16, 1 << 21  # labelled at once, in whole frames


@dataclass(frozen=True, eq=False)
class Clustering:
    """The cluster of every pixel of a loop. All frames use the same centroids.

    Attributes:
        labels: uint8 (T, H, W): 0 outside the sector and on text, 1 for the darkest cluster, and so on.
        centroids: in label order, (K, angles), in the space of the descriptors' square roots.
    """

    labels: NDArray[np.uint8]
    centroids: NDArray[np.float32]

    @property
    def blood(self) -> NDArray[np.bool_]:
        """The darkest cluster, (T, H, W). With a contrast agent, blood is the brightest instead."""
        return np.asarray(self.labels == 1)


def _compute_sector_mask(frames: NDArray[np.uint8], whole_frame: bool) -> NDArray[np.bool_]:
    if whole_frame:
        return np.ones(frames.shape[1:], bool)
    inside = compute_redaction_mask(frames, find_sector(frames).polygon.numpy())
    if not inside.any():
        raise InputError("the whole image may be burnt-in text: pass whole_frame=True to cluster it")
    return inside


def _fit_centroids(
    images: Tensor, inside: NDArray[np.bool_], clusters: int, seed: int, options: tuple[int, int, int]
) -> Tensor:
    """Return centroids (K, angles), darkest first, of random pixels ``inside`` ``images`` (T, H, W)."""
    if images.amin() == images.amax():
        raise InputError(
            f"the frames have one grey level, {images.amin().item()}, so there is nothing to cluster"
        )
    positions, generator = np.argwhere(inside)[:, ::-1], np.random.default_rng(seed)
    point_count = min(_SAMPLE_POINT_COUNT // len(images), len(positions))
    points = torch.from_numpy(
        np.stack([generator.choice(positions, point_count, replace=False) for _ in images])
    )
    sample = [
        radon.descriptors_at(image[None].float(), image_points[None], *options)
        for image, image_points in zip(images, points.to(images.device).float(), strict=True)
    ]
    centroids, labels = kmeans.kmeans(torch.cat(sample, dim=2).sqrt().mT, clusters, seed, restarts=RESTARTS)
    if (found_count := len(labels.unique())) < clusters:
        raise InputError(
            f"the frames have too few distinct patches for {clusters} clusters: {found_count} found"
        )
    return centroids[0, centroids[0].mean(1).argsort()]


def cluster(
    loop: Cine | ArrayLike | Tensor,
    clusters: int = 2,
    *,
    seed: int = 0,
    side: int = 10,
    angles: int = 37,
    smoothing: int = 5,
    whole_frame: bool = False,
    device: str | torch.device | None = None,
    progress: Progress = iter_without_progress,
) -> Clustering:
    """Divide a loop's sector into blood and tissue, or into more clusters.

    Args:
        loop: a cine, or frames that `Cine` takes.
        clusters: the number of clusters, from 2 to 32.
        seed: of the k-means.
        side: as in `radon_descriptors`, like ``angles`` and ``smoothing``.
        whole_frame: label every pixel, with no search for the sector or for text.
        device: by default that of a tensor, or else CUDA if it is available.
        progress: wraps the iteration over frames, to show progress.

    Returns:
        The labels (T, H, W), from 1 for the darkest cluster, and the centroids.

    Examples:
        >>> clustering = et.cluster(et.simulate("4ch", frames=2, size=(96, 128)).cine, clusters=3)
        >>> clustering.labels.shape, int(clustering.labels.max())
        ((2, 96, 128), 3)
    """
    clusters, seed = validate_int("clusters", clusters, 2, 32), validate_int("seed", seed, 0, 2**32 - 1)
    options = validate_patch_options(side, angles, smoothing)
    target_device = resolve_device(device or (loop.device if isinstance(loop, Tensor) else None))
    frames = (loop if isinstance(loop, Cine) else Cine(loop)).frames  # type: ignore[arg-type]
    sector = _compute_sector_mask(frames, whole_frame)
    box = ndimage.find_objects(sector.view(np.uint8))[0]
    inside = sector[box]
    # Pixels outside the sector take the nearest value inside it, so that no patch contains the black
    # background or text.
    nearest = ndimage.distance_transform_edt(~inside, return_distances=False, return_indices=True)
    source_indices = np.ravel_multi_index(
        (nearest[0] + box[0].start, nearest[1] + box[1].start), sector.shape
    )

    def upload_filled_frames(frames_to_fill: NDArray[np.uint8]) -> Tensor:
        return torch.from_numpy(
            frames_to_fill.reshape(len(frames_to_fill), -1).take(source_indices, axis=1)
        ).to(target_device)

    centroids = _fit_centroids(
        upload_filled_frames(frames[select_evenly_spaced_frames(len(frames), _SAMPLE_FRAME_COUNT)]),
        inside,
        clusters,
        seed,
        options,
    )
    labels = np.zeros(frames.shape, np.uint8)
    chunk_length = max((_CPU_CHUNK_PIXELS if centroids.is_cpu else _GPU_CHUNK_PIXELS) // inside.size, 1)
    for start in progress(range(0, len(frames), chunk_length), "Clustering"):
        images = upload_filled_frames(frames[start : start + chunk_length]).float()
        features = radon.descriptors(images, *options).sqrt_().flatten(2).mT
        chunk_labels = kmeans.assign(features, centroids.expand(len(images), -1, -1)).byte() + 1
        labels[start : start + chunk_length, *box] = chunk_labels.view(images.shape).cpu().numpy() * inside
    return Clustering(labels, centroids.cpu().numpy())
