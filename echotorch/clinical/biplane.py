"""The biplane method of disks."""

from dataclasses import dataclass
from typing import NamedTuple

from echotorch.core.measures import Interval, compute_ef_interval, compute_ejection_fraction
from echotorch.core.reasons import Reason
from echotorch.segmentation.result import Segmentation
from echotorch.shape.volume import Disks, compute_volume

_MAX_SINGLE_PLANE_EF_DIFFERENCE = (
    35  # EF points; a wall-motion defect in one view causes a smaller difference
)


@dataclass(frozen=True)
class Biplane:
    """Volumes in mL and fractions in percent; ``None`` where withheld, as ``reasons`` explains.

    Attributes:
        ejection_fraction_interval: the 90% interval for an expert's value, if the model is calibrated.
        atrial_volume: the maximum left-atrial volume, if both views show the whole atrium.
        atrial_emptying_fraction: given under the same condition.

    Examples:
        >>> result = et.load_model().segment(et.read_cine("loop.dcm"))
        >>> study = et.biplane(result, result)  # the same view twice is not a pair
        >>> study.ejection_fraction, bool(study.reasons)
        (None, True)
    """

    edv: float | None
    esv: float | None
    ejection_fraction: float | None
    reasons: tuple[str, ...] = ()
    ejection_fraction_interval: Interval | None = None
    atrial_volume: float | None = None
    atrial_emptying_fraction: float | None = None


class Plane(NamedTuple):
    """The disks of one view's beat: the input of the biplane method.

    Attributes:
        ventricle: the cavity at ED and ES.
        atrium: the atrium at its maximum and minimum volume, if it can be measured.
        is_calibrated: whether lengths are in mm.
        margin: the half-width of the biplane EF interval if the other view had this view's image quality.
    """

    ventricle: Disks
    atrium: Disks | None
    is_calibrated: bool
    margin: float | None


def biplane(two_chamber: Segmentation, four_chamber: Segmentation) -> Biplane:
    """Measure a study from the typical beat of each view, on each phase's longer axis.

    Without calibration the views are scaled to one end-diastolic length, which gives EF but no mL.

    Args:
        two_chamber: the result of `Model.segment` for the two-chamber view.
        four_chamber: the result for the four-chamber view of the same study.

    Returns:
        The volumes and the ejection fraction, or the reasons for withholding them.

    Examples:
        >>> cines = [et.simulate(view, frames=8, size=(96, 128)).cine for view in ("2ch", "4ch")]
        >>> study = et.biplane(*et.load_model().segment(cines, view=["2ch", "4ch"]))
        >>> answer = study.reasons or (study.edv, study.esv, study.ejection_fraction)
    """
    views = two_chamber, four_chamber
    reasons = [f"{result.view}: {reason}" for result in views for reason in result.reasons]
    if {result.view for result in views} != {"2ch", "4ch"}:
        reasons.append(f"the views are {two_chamber.view} and {four_chamber.view}, not 2ch and 4ch")
    if reasons:
        return Biplane(None, None, None, tuple(reasons))
    return measure_biplane(*map(compute_plane, views))


def get_biplane_margin(result: Segmentation, error_scale: float) -> float | None:
    """Return `Plane.margin` from the typical beat's ``error_scale``, which is NaN if unknown."""
    factor = result.errors.biplane if result.errors else None
    return factor * error_scale if factor and error_scale > 0 else None


def compute_plane(result: Segmentation) -> Plane:
    """Return the typical beat of an apical view."""
    (diameters, lengths), error_scale = result.compute_planes()
    return Plane(
        ventricle=Disks(diameters[:2], lengths[:2]),
        atrium=None if result.atrial_emptying_fraction is None else Disks(diameters[2:], lengths[2:]),
        is_calibrated=result.spacing is not None,
        margin=get_biplane_margin(result, error_scale),
    )


def measure_biplane(first: Plane, second: Plane) -> Biplane:
    """Combine a two- and a four-chamber plane, in either order, unless their single-plane EFs disagree."""
    planes = first, second
    first_ef, second_ef = (
        compute_ejection_fraction(*compute_volume(plane.ventricle, plane.ventricle).tolist())
        for plane in planes
    )
    if abs(first_ef - second_ef) > _MAX_SINGLE_PLANE_EF_DIFFERENCE:
        return Biplane(None, None, None, (Reason.VIEWS_DISAGREE.sentence,))
    is_calibrated = first.is_calibrated and second.is_calibrated
    length_units = [1 if is_calibrated else plane.ventricle.length[0] for plane in planes]

    def compute_millilitres(*chambers: Disks) -> list[float]:
        scaled = (
            Disks(disks.diameters / unit, disks.length / unit)
            for disks, unit in zip(chambers, length_units, strict=True)
        )
        return (compute_volume(*scaled) / 1000).tolist()

    edv, esv = compute_millilitres(first.ventricle, second.ventricle)
    atrial_volumes = (
        compute_millilitres(first.atrium, second.atrium) if first.atrium and second.atrium else None
    )
    fraction = compute_ejection_fraction(edv, esv)
    margin = (first.margin + second.margin) / 2 if first.margin and second.margin else None
    return Biplane(
        edv=edv if is_calibrated else None,
        esv=esv if is_calibrated else None,
        ejection_fraction=fraction,
        reasons=() if is_calibrated else ("volumes in mL need both views' pixel spacing",),
        ejection_fraction_interval=compute_ef_interval(fraction, margin),
        atrial_volume=atrial_volumes[0] if atrial_volumes and is_calibrated else None,
        atrial_emptying_fraction=compute_ejection_fraction(*atrial_volumes) if atrial_volumes else None,
    )
