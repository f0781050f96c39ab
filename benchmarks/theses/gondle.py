"""Gondle's claims: clustering by Radon descriptors, and demons in their space."""

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
import torch

import echotorch as et
from benchmarks.descriptors.accuracy import dice
from benchmarks.descriptors.comparators import DESCRIPTORS
from benchmarks.descriptors.phantom import NOISE, RADII, speckled_disc
from benchmarks.motion.cases import Case, build_warped_case
from benchmarks.motion.peers import denoise_image
from benchmarks.theses.tables import format_comparison
from echotorch.features.clustering import RESTARTS
from echotorch.io.datasets import LabelledLoop
from echotorch.motion import measures
from echotorch.motion.registration import Registration
from echotorch_kernels.kmeans import kmeans

DESCRIPTOR_NAMES = ("Radon", *DESCRIPTORS)
# Each registration method, and whether its input is wavelet-denoised.
METHODS = {
    "`feature-distance`": ("feature-distance", False),
    "`feature-channels`": ("feature-channels", False),
    "`demons`": ("demons", False),
    "`demons`, denoised": ("demons", True),
    "`lucas-kanade-flow`": ("lucas-kanade-flow", False),
    "`probabilistic-flow`": ("probabilistic-flow", False),
    "`probabilistic`": ("probabilistic", False),
}


def segment_blood(name: str, image, region, truth, scored_mask):
    """Cluster ``region`` in two. Blood is the darker cluster for Radon, else the one that scores higher."""
    if name == "Radon":
        features = et.radon_descriptors(image[None])[0].sqrt().permute(1, 2, 0).numpy()
    else:
        # HOG needs even sides.
        even = np.pad(image, [(0, side % 2) for side in image.shape], "edge")
        features = DESCRIPTORS[name](even / 255)[: len(image), : image.shape[1]]
    centroids, labels = kmeans(torch.from_numpy(features[region]).float()[None], 2, restarts=RESTARTS)
    is_blood = np.zeros_like(region)
    is_blood[region] = (labels[0] == centroids[0].mean(1).argmin()).numpy()
    candidates = [is_blood] if name == "Radon" else [is_blood, ~is_blood]
    return max((mask & scored_mask for mask in candidates), key=lambda mask: dice(mask, truth))


def discs(seeds: int = 3, radii: Sequence[int] = RADII, side: int = 128) -> str:
    """Tabulate each descriptor's Dice on speckled discs of ``radii``, in images of ``side`` pixels."""

    def compute_disc_dice(name, noise, radius, seed):
        image, disc = speckled_disc(radius, noise, 100 * radius + seed, (side, side))
        full_mask = np.ones_like(disc)
        return dice(segment_blood(name, image, full_mask, disc, full_mask), disc)

    cases = list(product(radii, range(seeds)))
    results = {
        name: [[compute_disc_dice(name, w, *case) for case in cases] for w in NOISE.values()]
        for name in DESCRIPTOR_NAMES
    }
    return format_comparison(["Descriptor", *(f"Dice, {level} speckle" for level in NOISE)], results)


def tissues(loops: Sequence[LabelledLoop]) -> str:
    """Cluster the sector of each loop's first frame, and tabulate the Dice inside the epicardium."""

    def compute_scores(name, loop):
        image, cavity, wall = loop.cine.frames[0], loop.masks[0] == 1, loop.masks[0] == 2
        is_blood = segment_blood(name, image, sectors[loop], cavity, cavity | wall)
        return dice(is_blood, cavity), dice(~is_blood & (cavity | wall), wall)

    sectors = {loop: et.cluster(loop.cine).labels[0] > 0 for loop in loops}
    results = {
        name: np.transpose([compute_scores(name, loop) for loop in loops]) for name in DESCRIPTOR_NAMES
    }
    return format_comparison(["Descriptor", "Dice, blood", "Dice, wall"], results)


def _register_pair(fixed, moving, method: str, denoise: bool) -> Registration:
    return et.register(*(denoise_image(image) if denoise else image for image in (fixed, moving)), method)


def shrinking_discs(seeds: int = 3, side: int = 128) -> str:
    """Register each disc to the next smaller one, and tabulate the SSD of the warped noise-free discs."""

    def compute_scores(method, noise, radii, seed):
        clean, noisy = (
            [speckled_disc(r * side / 128, w, 100 * r + seed, (side, side))[0] for r in radii[::-1]]
            for w in (0, noise)
        )
        # Each image is scaled by its brightest speckle, so normalise by the background in its top rows.
        registration = _register_pair(
            *(60 * image.astype(float) / image[:8].mean() for image in noisy), *method
        )
        # Invert the images, so that the warp's zero padding equals the background.
        return float(measures.ssd(255 - clean[0], registration.warp(255 - clean[1])))

    levels, cases = {"no": 0} | NOISE, list(product(pairwise(RADII), range(seeds)))
    results = {
        name: [[compute_scores(method, w, *case) for case in cases] for w in levels.values()]
        for name, method in METHODS.items()
    }
    return format_comparison(["Method", *(f"SSD, {level} speckle" for level in levels)], results, [0] * 4)


def known_warps(loops: Sequence[LabelledLoop]) -> str:
    """Tabulate the errors on known warps of each loop's first frame, without and with added speckle."""
    frames = [loop.cine.frames[0] for loop in loops]
    clean, speckled = (
        [build_warped_case(frame, strength, np.random.default_rng(seed)) for seed, frame in enumerate(frames)]
        for strength in (0, 1)
    )

    def compute_scores(case: Case, method):
        field = _register_pair(case.fixed, case.moving, *method).displacement
        kinds = measures.end_point_error, measures.mddf, measures.rddf
        return [float(kind(field, case.truth, case.region)) for kind in kinds]

    results = {
        name: np.transpose(
            [
                compute_scores(a, method)[:1] + compute_scores(b, method)
                for a, b in zip(clean, speckled, strict=True)
            ]
        )
        for name, method in METHODS.items()
    }
    header = ["Method", "Warp alone: error, pixels", "With speckle: error", "MDDF, pixels", "RDDF, degrees"]
    return format_comparison(header, results, [2, 2, 2, 0])


def heartbeats(loops: Sequence[LabelledLoop]) -> str:
    """Register each loop's ED frame to its ES frame, and tabulate the SSD and the cavity's Dice."""

    def compute_scores(loop, method):
        ed, es = (loop.labelled.index(frame) for frame in (loop.cine.ed, loop.cine.es))
        fixed, moving = loop.cine.frames[[loop.cine.es, loop.cine.ed]]
        registration = _register_pair(fixed, moving, *method)
        cavity_dice = measures.dice(registration.warp_labels(loop.masks[ed]), loop.masks[es])
        warped = registration.warp(moving).reshape(fixed.shape)
        return float(measures.ssd(fixed, warped, fixed > 0)), float(cavity_dice)

    results = {name: np.transpose([compute_scores(loop, m) for loop in loops]) for name, m in METHODS.items()}
    return format_comparison(["Method", "SSD, grey levels squared", "Cavity Dice"], results, [0, 3])
