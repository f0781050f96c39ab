"""One simulated loop with its ground truth."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.core.validation import check_range
from echotorch.core.views import VIEWS, View, get_landmark_count, is_closed, parse_view
from echotorch.io.datasets import LabelledLoop
from echotorch.shape.arc_length import compute_arc_lengths
from echotorch.simulation.patient import (
    Lesion,
    LesionOption,
    compute_contraction,
    count_systolic_frames,
    sample_patient,
)
from echotorch.simulation.scanner import Transducer, sample_transducer
from echotorch.simulation.scene import generate_scatterers
from echotorch.simulation.ventricle import (
    POINTS_PER_LANDMARK,
    Ventricle,
    find_peak_shortening,
    sample_ventricle,
)
from echotorch_kernels.contours import rasterise
from echotorch_kernels.sampling import sample

MAX_FRAME_COUNT = 2000
MAX_PIXEL_COUNT = 2**29  # in the whole loop


@dataclass(frozen=True, eq=False)
class Simulation:
    """A simulated loop and its ground truth. Points are (x, y) in pixels.

    Attributes:
        cine: the frames, with spacing, times and R waves. It declares neither ED nor ES.
        endocardium: material points, (T, P, 2).
        epicardium: material points, (T, P, 2).
        ed: the first end-diastolic frame; ``None`` if a partial beat has none.
        es: the first end-systolic frame after ``ed``, or else before it; ``None`` if there is none.
        volumes: mL, (T,).
        ejection_fraction: percent, over the whole beat.
        heart_rate: beats a minute.
        lesion: the patient's lesion, whether or not this view intersects it.
        strain: change of the endocardium's length since ED in percent, (T,).
        segment_strain: the strain of six equal segments, (T,) each, by name and in the contour's order.
    """

    cine: Cine
    view: View
    endocardium: NDArray[np.float32]
    epicardium: NDArray[np.float32]
    ed: int | None
    es: int | None
    volumes: NDArray[np.float64]
    ejection_fraction: float
    heart_rate: float
    lesion: Lesion | None
    strain: NDArray[np.float32]
    segment_strain: dict[str, NDArray[np.float32]]
    _contours: Tensor = field(repr=False)
    _ventricle: Ventricle = field(repr=False)
    _probe: Transducer = field(repr=False)
    _shortenings: Tensor = field(repr=False)

    def masks(self) -> NDArray[np.uint8]:
        """Return label masks (T, H, W) from the dense contours: 1 cavity, 2 myocardium."""
        masks = np.zeros_like(self.cine.frames)
        for mask, (inner, outer) in zip(masks, self._contours, strict=True):
            ventricle_polygon = outer if is_closed(self.view) else torch.cat([inner[:1], outer, inner[-1:]])
            for label, polygon in ((2, ventricle_polygon), (1, inner)):
                mask[rasterise(polygon[None], self._probe.size)[0].numpy()] = label
        return masks

    def track(self, points: ArrayLike, start: int, end: int) -> NDArray[np.float32]:
        """Return the positions on frame ``end`` of the tissue at ``points`` (..., 2) on frame ``start``."""
        pixels = torch.tensor(np.array(points, dtype=np.float32))
        if pixels.shape[-1:] != (2,):
            raise InputError(f"points must have shape (..., 2), not {tuple(pixels.shape)}")
        for name, frame in (("start", start), ("end", end)):
            check_range(name, frame, 0, len(self._shortenings) - 1, integer=True)
        at_ed = self._ventricle.transform_points(
            self._probe.from_pixels(pixels), self._shortenings[start], inverse=True
        )
        return self._probe.to_pixels(self._ventricle.transform_points(at_ed, self._shortenings[end])).numpy()

    def labelled(self, patient: str) -> LabelledLoop:
        """Return the loop as training data for ``patient``, with every frame's mask and any ED and ES."""
        cine = self.cine if None in (self.ed, self.es) else replace(self.cine, ed=self.ed, es=self.es)
        return LabelledLoop(patient, self.view, cine, tuple(range(len(cine.frames))), self.masks())


def _validate_frame_count(frames: int, beats: float, size: tuple[int, int]) -> int:
    check_range("frames", frames, 2, 500, integer=True)
    check_range("beats", beats, 0, 100)
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError(f"size must be (height, width), not {size!r}")
    for name, side in zip(("height", "width"), size, strict=True):
        check_range(name, side, 32, 2048, integer=True)
    count = round(frames * beats)
    check_range(
        "frames x beats at this size", count, 1, min(MAX_FRAME_COUNT, MAX_PIXEL_COUNT // (size[0] * size[1]))
    )
    return count


def simulate(
    view: str = "4ch",
    seed: int = 0,
    *,
    contrast: bool = False,
    ejection_fraction: float | None = None,
    heart_rate: float | None = None,
    frames: int = 20,
    beats: float = 1.0,
    start_phase: float = 0.0,
    size: tuple[int, int] = (256, 360),
    lesion: LesionOption = "random",
) -> Simulation:
    """Simulate one view of the patient that ``seed`` determines.

    Args:
        view: ``2ch``, ``3ch``, ``4ch`` or ``sax``.
        seed: selects the patient, whose views share one ejection fraction, heart rate and lesion.
        contrast: a bright cavity and a faint wall.
        ejection_fraction: percent, 10 to 80; by default drawn from 20 to 75. An akinetic lesion caps it at
            65, and a dyskinetic one at 50.
        heart_rate: beats a minute, 30 to 200; by default drawn from 50 to 110.
        frames: frames in a beat, 2 to 500.
        beats: the loop's length, whole or not.
        start_phase: the fraction of a beat after ED at which the loop starts, rounded to a frame.
        size: (height, width), each 32 to 2048.
        lesion: a `Lesion`, ``None``, or ``"random"``: hypokinesia in three patients out of ten.

    Returns:
        The loop, with its true contours (T, P, 2), masks, volumes and strain.

    Examples:
        >>> loop = et.simulate("4ch", seed=3, ejection_fraction=45, frames=8, size=(96, 128))
        >>> loop.cine.frames.shape, loop.endocardium.shape, round(loop.ejection_fraction)
        ((8, 96, 128), (8, 25, 2), 45)
    """
    plane, count = parse_view(view), _validate_frame_count(frames, beats, size)
    check_range("seed", seed, 0, 2**63 - 1, integer=True)
    check_range("start_phase", start_phase, 0, 1)
    if not (lesion is None or isinstance(lesion, Lesion) or lesion == "random"):
        raise InputError(f"lesion must be a Lesion, None or 'random', not {lesion!r}")
    if ejection_fraction is not None:
        check_range("ejection_fraction", ejection_fraction, 10, 80)
    if heart_rate is not None:
        check_range("heart_rate", heart_rate, 30, 200)

    patient = sample_patient(seed, ejection_fraction, heart_rate, lesion)
    random = np.random.default_rng([seed, 1 + VIEWS.index(plane)])
    ventricle = sample_ventricle(patient, plane, random)
    probe = sample_transducer(ventricle, (size[0], size[1]), random)

    steps = (round(start_phase * frames) + np.arange(count)) % frames
    systole, interval = count_systolic_frames(patient.heart_rate, frames), 60 / patient.heart_rate / frames
    before, contraction, after = (
        compute_contraction((steps / frames + shift) % 1, systole / frames, patient.atrial_kick)
        for shift in (-0.02, 0, 0.02)
    )
    # The valve opens in proportion to the filling rate.
    openings = np.where(steps > systole, np.clip(0.3 + 10 * (before - after), 0, 1), 0)
    peak = find_peak_shortening(ventricle)
    shortenings = torch.tensor(peak * contraction).float()

    images = _render_frames(ventricle, probe, shortenings, openings.tolist(), interval, contrast, random)
    times, ed_frames = np.arange(count, dtype=np.float64) * np.float64(interval), np.flatnonzero(steps == 0)
    ed = min(ed_frames.tolist(), default=None)
    es = min(
        np.flatnonzero(steps == systole).tolist(), key=lambda index: (index < (ed or 0), index), default=None
    )
    moved = ventricle.transform_points(ventricle.contours, shortenings[:, None, None])
    contours = probe.to_pixels(moved)
    landmarks = contours[:, :, ::POINTS_PER_LANDMARK][:, :, : get_landmark_count(plane)].numpy()
    stride = (moved.shape[2] - 1) // 6
    lengths, ed_lengths = (
        compute_arc_lengths(line)[..., ::stride].diff() for line in (moved[:, 0], ventricle.contours[0])
    )
    edv, esv = ventricle.compute_volume(torch.tensor([[0], [peak]])).tolist()
    return Simulation(
        cine=Cine(images, (probe.spacing, probe.spacing), times, r_waves=times[ed_frames]),
        view=plane,
        endocardium=landmarks[:, 0].copy(),
        epicardium=landmarks[:, 1].copy(),
        ed=ed,
        es=es,
        volumes=ventricle.compute_volume(shortenings[:, None]).numpy(),
        ejection_fraction=100 * (1 - esv / edv),
        heart_rate=float(patient.heart_rate),
        lesion=patient.lesion,
        strain=(100 * (lengths.sum(1) / ed_lengths.sum() - 1)).numpy(),
        segment_strain=dict(
            zip(ventricle.segments, (100 * (lengths / ed_lengths - 1)).T.numpy(), strict=True)
        ),
        _contours=contours,
        _ventricle=ventricle,
        _probe=probe,
        _shortenings=shortenings,
    )


def _render_frames(
    ventricle: Ventricle,
    probe: Transducer,
    shortenings: Tensor,
    openings: list[float],
    interval: float,
    contrast: bool,
    random: np.random.Generator,
) -> NDArray[np.uint8]:
    """Sample each frame's scatterers along the beams through the inverse motion, and render them."""
    generator = torch.Generator().manual_seed(int(random.integers(2**62)))
    low, high = probe.beams.flatten(0, 1).aminmax(dim=0)
    corners, pitch = torch.stack([low - 10, high + 10]), 1.3 * probe.step
    fields = generate_scatterers(ventricle, corners, pitch, openings, interval, contrast, random, generator)
    echoes = (
        sample(
            cells[None],
            (ventricle.transform_points(probe.beams, shortening, inverse=True)[None] - corners[0]) / pitch,
        )
        for cells, shortening in zip(fields, shortenings, strict=True)
    )
    return probe.render_frames(echoes, random, generator).numpy()
