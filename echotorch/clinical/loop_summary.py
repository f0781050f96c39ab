"""The values of a loop that a stage's global measures need, so that a batch stores no frames or contours."""

from typing import NamedTuple

import torch

from echotorch.clinical.biplane import Plane, get_biplane_margin
from echotorch.clinical.loop import Loop
from echotorch.core.views import View
from echotorch.motion.strain import StrainMethod
from echotorch.segmentation.result import to_optional
from echotorch.shape.volume import Disks


class LoopSummary(NamedTuple):
    """The global measures of one reliable loop, as JSON-serializable values.

    Attributes:
        is_apical: whether the view is apical. Other views have no measures.
        is_recognised: whether the view was named, or view and mirroring were recognised confidently.
        is_identified: whether the file identifies its patient.
        is_calibrated: whether lengths are in mm rather than pixel widths.
        ejection_fraction: single-plane, as are ``edv`` and ``esv``.
        diameters: of the disks at the typical beat's ED and ES, (2, N).
        axis_lengths: of the long axis at ED and ES, (2,).
        strain: global longitudinal strain, by the best ``strain_method`` that gives one.
        ejection_fraction_interval: its lower and upper limit.
        biplane_margin: as `Plane.margin`.
        atrium_cut: whether the model has an atrium that extends beyond the image.
        atrial_diameters: of the atrium's disks at its maximum and minimum volume, (2, N).
        atrial_lengths: of the atrium's axis at those frames, (2,).
        atrial_volume: single-plane, as is ``atrial_emptying_fraction``.
    """

    view: View
    heart_rate: float | None = None
    is_apical: bool = False
    is_recognised: bool = False
    is_identified: bool = False
    is_calibrated: bool = False
    ejection_fraction: float | None = None
    edv: float | None = None
    esv: float | None = None
    diameters: list[list[float]] | None = None
    axis_lengths: list[float] | None = None
    strain: float | None = None
    strain_method: StrainMethod | None = None
    ejection_fraction_interval: list[float] | None = None
    biplane_margin: float | None = None
    atrium_cut: bool = False
    atrial_diameters: list[list[float]] | None = None
    atrial_lengths: list[float] | None = None
    atrial_volume: float | None = None
    atrial_emptying_fraction: float | None = None
    septal_mapse: float | None = None
    lateral_mapse: float | None = None

    @property
    def plane(self) -> Plane:
        """The disks as float64 tensors, for `measure_biplane`."""

        def make_disks(*parts: object) -> Disks:
            return Disks(*(torch.tensor(part, dtype=torch.float64) for part in parts))

        atrium = make_disks(self.atrial_diameters, self.atrial_lengths) if self.atrial_lengths else None
        return Plane(
            make_disks(self.diameters, self.axis_lengths), atrium, self.is_calibrated, self.biplane_margin
        )


def _get_strain(loop: Loop) -> tuple[float | None, StrainMethod | None]:
    """Return the global strain by speckle or, unless the speckle contradicts them, by the contours."""
    values, tracking = loop.result.values, loop.separate_tracking
    strain = tracking.global_strain if tracking else to_optional(values.global_strain)
    if strain is not None:
        return strain, "speckle"
    strain = None if tracking and tracking.contradicted else to_optional(values.contour_strain)
    return strain, None if strain is None else "contour"


def summarize_loop(loop: Loop) -> LoopSummary:
    """Collect the values of a reliable loop."""
    result, source, measures = loop.result, loop.source, loop.result.measures
    if measures.ejection_fraction is None:
        return LoopSummary(loop.view, loop.heart_rate)
    values, (strain, strain_method) = loop.regional_values, _get_strain(loop)
    has_atrium = measures.atrial_emptying_fraction is not None
    return LoopSummary(
        view=loop.view,
        heart_rate=loop.heart_rate,
        is_apical=True,
        is_recognised=bool(loop.segment_numbers or (source and source.view)),
        is_identified=bool(source and source.identified),
        is_calibrated=result.spacing is not None,
        ejection_fraction=measures.ejection_fraction,
        edv=measures.edv,
        esv=measures.esv,
        diameters=values.diameters[:2],
        axis_lengths=values.axis_lengths[:2],
        strain=strain,
        strain_method=strain_method,
        ejection_fraction_interval=list(measures.ejection_fraction_interval or ()) or None,
        biplane_margin=get_biplane_margin(result, values.error_scale),
        atrium_cut=result.atrium_cut,
        atrial_diameters=values.diameters[2:] if has_atrium else None,
        atrial_lengths=values.axis_lengths[2:] if has_atrium else None,
        atrial_volume=measures.atrial_volume,
        atrial_emptying_fraction=measures.atrial_emptying_fraction,
        septal_mapse=measures.septal_mapse,
        lateral_mapse=measures.lateral_mapse,
    )
