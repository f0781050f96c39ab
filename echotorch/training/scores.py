"""Scoring a model against labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from echotorch.core.errors import InputError, ModelError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.reasons import Reason
from echotorch.core.views import View, is_closed
from echotorch.datasets.echonet import is_echonet
from echotorch.io.datasets import Entry, LabelledLoop, list_dataset
from echotorch.io.reader_utils import PathArgument
from echotorch.motion.measures import dice
from echotorch.segmentation.model import Model, Options
from echotorch.segmentation.quality.uncertainty import ErrorModel, compute_error_scale
from echotorch.segmentation.result import Segmentation
from echotorch.shape.outline import compute_region_polygons, is_anatomical, rasterise_labels
from echotorch.shape.pose import compute_ventricle_pose
from echotorch.shape.volume import Disks, compute_landmark_disks
from echotorch.training.examples import extract_labelled_atria, extract_labelled_shapes, find_labelled_extrema
from echotorch_kernels import similarity
from echotorch_kernels.contours import distance

# The mean contour distance over the long axis, which needs no calibration. Casero's limit is larger.
DIVERGENCE_THRESHOLD = 0.1


@dataclass(frozen=True)
class LoopScore:
    """One loop against its labels, scored whether or not it was declined.

    Attributes:
        frames: a value of each measure for every labelled frame. Distances are NaN where uncalibrated, and so
            are measures of an epicardium that has no label.
        ed: the index of end-diastole among those frames.
        es: the index of end-systole among those frames.
        found: the fitted cavity's disks at ED and ES; ``None`` for a short axis.
        labelled: the labels' disks.
        found_atrium: the fitted atrium's disks at ES, in mm, where the result measures it.
        labelled_atrium: the labelled atrium's disks, under the same condition.
        errors: the model's calibration.
    """

    patient: str
    view: View
    quality: str | None
    recognised: bool
    reason_codes: tuple[Reason, ...]
    frames: dict[str, NDArray[np.float64]]
    ed: int
    es: int
    found: Disks | None
    labelled: Disks | None
    found_atrium: Disks | None = None
    labelled_atrium: Disks | None = None
    errors: ErrorModel | None = None

    @property
    def error_scale(self) -> float:
        """The scale of the EF's error, as in `Segmentation`; NaN for a model with no calibration."""
        return float(compute_error_scale(self.frames["expected_dice"][[self.ed, self.es]]))


def compute_contour_distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the symmetric mean and Hausdorff distances (L,) between polygons ``a`` and ``b`` (L, V, 2)."""
    directed = [distance(b, a), distance(a, b)]
    return (directed[0].mean(1) + directed[1].mean(1)) / 2, torch.cat(directed, 1).amax(1)


def score_loop(loop: LabelledLoop, result: Segmentation) -> LoopScore:
    """Compare the segmentation ``result`` with the labels of ``loop``."""
    cine, frames, closed = loop.cine, list(loop.labelled), is_closed(loop.view)
    pixel_scale, pixel_mm = torch.tensor([1, cine.aspect]), cine.spacing[0] if cine.spacing else np.nan
    truth = extract_labelled_shapes(loop, range(len(frames)))
    fitted = (
        torch.from_numpy(np.concatenate([result.endocardium, result.epicardium], axis=1)[frames])
        * pixel_scale
    )
    labels = (
        rasterise_labels(truth / pixel_scale, closed, result.size).numpy()
        if loop.masks is None
        else loop.masks
    )
    masks, is_fit_closed = result.masks(atrium=True)[frames], is_closed(result.view)
    (mean, hausdorff), (outer_mean, outer_hausdorff) = map(
        compute_contour_distances,
        compute_region_polygons(fitted, is_fit_closed),
        compute_region_polygons(truth, closed),
    )
    atria = None if result.atrium is None else extract_labelled_atria(loop, range(len(frames)), truth)
    unknown = torch.full_like(mean, np.nan)
    measures = {
        "dice": dice(masks == 1, labels == 1),
        "epicardial_dice": dice((masks == 1) | (masks == 2), (labels == 1) | (labels == 2)),
        "atrial_dice": unknown if atria is None else dice(masks == 3, labels == 3),
        "expected_dice": unknown if result.expected_dice is None else result.expected_dice[frames],
        "mean_distance_mm": mean * pixel_mm,
        "hausdorff_mm": hausdorff * pixel_mm,
        "epicardial_mean_distance_mm": outer_mean * pixel_mm,
        "epicardial_hausdorff_mm": outer_hausdorff * pixel_mm,
        "landmark_error_mm": (fitted - truth).norm(dim=2).mean(1) * pixel_mm
        if closed == is_fit_closed
        else unknown,
        "diverged": mean > DIVERGENCE_THRESHOLD * similarity.scale(compute_ventricle_pose(truth, closed)),
        "crossing": ~is_anatomical(fitted, is_fit_closed),
    }
    extrema = sorted(find_labelled_extrema(loop)[:2], key=lambda extremum: not extremum.full)
    ed, es = (int(np.abs(np.array(frames) - extremum.frame).argmin()) for extremum in extrema)
    scale = (
        cine.spacing[0]
        if cine.spacing
        else 1 / float(similarity.scale(compute_ventricle_pose(truth[ed], closed)))
    )
    found, labelled = (
        None if closed else compute_landmark_disks(s[[ed, es]].chunk(2, dim=1)[0] * scale)
        for s in (fitted, truth)
    )
    values = {name: np.asarray(value, dtype=np.float64) for name, value in measures.items()}
    if not loop.has_epicardium:
        values |= {
            name: values[name] * np.nan for name in values if name.startswith(("epicardial", "landmark"))
        }
    found_atrium = labelled_atrium = None
    if atria is not None and result.atrium is not None and cine.spacing and not result.atrium_cut:
        found_atrium = compute_landmark_disks(
            torch.from_numpy(result.atrium[frames[es]]) * pixel_scale * scale
        )
        labelled_atrium = compute_landmark_disks(atria[es] * scale)
    return LoopScore(
        patient=loop.patient,
        view=loop.view,
        quality=loop.quality,
        recognised=result.view == loop.view,
        reason_codes=result.reason_codes,
        frames=values,
        ed=ed,
        es=es,
        found=found,
        labelled=labelled,
        found_atrium=found_atrium,
        labelled_atrium=labelled_atrium,
        errors=result.errors,
    )


def score_entries(
    model: Model,
    entries: Sequence[Entry],
    name_views: bool = False,
    progress: Progress = iter_without_progress,
    **options: Unpack[Options],
) -> list[LoopScore]:
    """Segment ``entries`` with ``model`` and return a score for each. The options are as for `evaluate`."""
    loops = (entry.load() for entry in progress(entries, "Evaluating"))
    return [
        score_loop(loop, model.segment(loop.cine, loop.view if name_views else None, **options))
        for loop in loops
    ]


def score_dataset(
    model: Model,
    dataset: PathArgument,
    name_views: bool = False,
    progress: Progress = iter_without_progress,
    split: str | None = None,
    **options: Unpack[Options],
) -> list[LoopScore]:
    """Segment and score every loop of ``dataset`` whose view ``model`` covers.

    Args:
        model: it is given each loop's ED and ES frames, and no other label.
        dataset: a directory of labelled loops.
        name_views: also give the model each loop's view.
        progress: wraps the iteration over loops.
        split: the EchoNet-Dynamic split to score, instead of TEST.
        options: as for `Model.segment`.
    """
    if split is not None and not is_echonet(Path(dataset)):
        raise InputError(f"{dataset}: only EchoNet-Dynamic's layout has splits, but split={split!r}")
    entries = [entry for entry in list_dataset(dataset, False, split or "TEST") if entry.view in model.views]
    if not entries:
        raise ModelError(f"{dataset}: no loop has a view that the model covers ({', '.join(model.views)})")
    return score_entries(model, entries, name_views, progress, **options)
