"""Tissue probabilities from two networks: one localises the ventricle, and the other segments its crop."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch.core.views import VIEWS
from echotorch.features.canvas import ResamplingGrid, normalise
from echotorch.features.localiser import locate_ventricle, run_network
from echotorch.features.network import OTHER_VIEW, UNet, get_crop, has_atrium_channel
from echotorch.features.observation import (
    FeatureOutput,
    Features,
    Hints,
    LoopBatch,
    VentricleCrop,
    compute_frame_weights,
    make_valid_frame_mask,
    take_frames,
)
from echotorch.shape.pose import compute_pose_from_axis
from echotorch_kernels import similarity
from echotorch_kernels.constants import constant
from echotorch_kernels.filters import block_means

_CHUNK_FRAMES = {"cpu": 32, "cuda": 4096}  # frames in one call of the tissue network
# Strided convolutions make the maps depend slightly on the image's position. Temporal smoothing averages that
# out in a long loop. A short loop instead fills this many batch slots with copies of its frames, shifted by
# these (y, x) in map pixels.
_SLOT_COUNT, _SHIFTS = 8, (0, 0, -1, 1, 2, -1, 1, 2)


def compute_view_probabilities(localiser_logits: Tensor, tissue_logits: Tensor) -> Tensor:
    """Return the probabilities (B, 4) of `VIEWS` from the two networks' logits, each (B, classes).

    The localiser decides whether the image is a known view, and either network can detect an outflow tract.
    Their summed logits separate two chambers from four.
    """
    two_chamber, three_chamber, four_chamber, short_axis, _ = (
        localiser_logits[:, : OTHER_VIEW + 1].softmax(1).unbind(1)
    )
    outflow = (two_chamber + four_chamber) * tissue_logits[:, :OTHER_VIEW].softmax(1)[:, VIEWS.index("3ch")]
    logits = localiser_logits[:, :OTHER_VIEW] + tissue_logits[:, :OTHER_VIEW]
    apical = two_chamber + four_chamber - outflow
    fraction = (logits[:, VIEWS.index("2ch")] - logits[:, VIEWS.index("4ch")]).sigmoid()
    return torch.stack([apical * fraction, three_chamber + outflow, apical * (1 - fraction), short_axis], 1)


def _shift_frames(images: Tensor, frame_indices: Tensor, shifts: Tensor) -> Tensor:
    """Gather ``frame_indices`` (B, n) of ``images`` (B, T, ..., H, W), rolled by ``shifts`` (B, n, 2)."""
    margin, (height, width) = 2 * max(_SHIFTS), images.shape[-2:]
    padded = pad(images.flatten(0, -3), (margin,) * 4, "circular").unflatten(0, images.shape[:-2])
    windows = padded.unfold(-2, height, 1).unfold(-2, width, 1).movedim((-4, -3), (2, 3))
    loop_indices = torch.arange(images.shape[0], device=frame_indices.device)[:, None]
    shifted: Tensor = windows[loop_indices, frame_indices, *(margin - shifts).unbind(-1)]
    return shifted


def quantize_min_length(length: int, stride: int) -> int:
    """Return one `Hints.shortest` for all lengths that take the same code path, and so the same graph."""
    threshold = (_SLOT_COUNT // 2 + 1) * stride
    return threshold if length >= threshold else 1


def _get_inference_dtype(network: UNet) -> torch.dtype:
    """Return float16 on CUDA, bfloat16 on a processor that has instructions for it, and else float32."""
    if network.classes.weight.is_cuda:
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = network.classes.weight.is_cpu and (
        capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    )
    return torch.bfloat16 if has_bfloat16 else torch.float32


class LearnedFeatures(Features):
    """Two channels: the probability of the cavity, and that of the cavity with its wall less the atrium's.

    The atrium never overlaps the ventricle, so sharing a channel hides no edge and saves the fit a third.
    """

    def __init__(self, localiser: UNet, tissue: UNet) -> None:
        super().__init__()
        self.networks = localiser, tissue
        self.localiser, self.tissue = (
            each.copy_for_inference().to(_get_inference_dtype(each)) for each in self.networks
        )
        self.crop, self.has_atrium = get_crop(tissue), has_atrium_channel(tissue)
        # Similarities from crop pixels to ventricle coordinates, and from those to map pixels.
        upright = self.crop.upright
        start = similarity.invert(similarity.compose(upright, similarity.resizing(2, upright)))
        self._upright, self._start = tuple(upright.tolist()), tuple(start.tolist())

    def make_crop_grid(self, axis: Tensor, axes: Tensor) -> tuple[ResamplingGrid, Tensor]:
        """Return the tissue network's canvas, and the ventricle's pose (B, 4) on its maps.

        Args:
            axis: the apex and base in input pixels, (B, 2, 2).
            axes: `ResamplingGrid.axes`, (B, 2).
        """
        pose = similarity.compose(
            compute_pose_from_axis(*(axis / axes[:, None]).unbind(1)), constant(self._upright, axis)
        )
        return ResamplingGrid(self.crop.size, pose, axes), constant(self._start, axis).expand_as(pose)

    def predict_maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return maps (B, T, C, H / 2, W / 2) and logits (B, T, 7) of normalised ``images`` (B, T, H, W)."""
        chunk = None if torch.compiler.is_compiling() else _CHUNK_FRAMES.get(images.device.type)
        if chunk is None or images.shape[:2].numel() <= chunk:
            maps, logits = run_network(self.tissue, images)
        else:
            parts = (run_network(self.tissue, part) for part in images.flatten(0, 1).split(chunk))
            maps, logits = (
                torch.cat(each).unflatten(0, images.shape[:2]) for each in zip(*parts, strict=True)
            )
        maps = maps.sigmoid_()
        if self.has_atrium:
            cavity, ventricle, atrium = maps.unbind(2)
            maps = torch.stack([cavity, ventricle - atrium], 2)
        return maps, logits

    def _predict_loops(self, images: Tensor, lengths: Tensor, min_length: int) -> tuple[Tensor, Tensor]:
        """Run `predict_maps`, average over a short loop's shifted copies, and average each loop's logits."""
        if 2 * min_length > _SLOT_COUNT:
            maps, logits = self.predict_maps(images)
            return maps, (compute_frame_weights(lengths, maps.shape[1])[..., None] * logits).sum(1)
        frame_count, max_copy_count = images.shape[1], len(_SHIFTS) // 2
        slots = torch.arange(_SLOT_COUNT, device=lengths.device)
        copy_counts = (_SLOT_COUNT // lengths).clamp(1, max_copy_count)[:, None]
        frame_indices, copy_indices = slots % lengths[:, None], slots // lengths[:, None]
        shifts = constant(_SHIFTS, copy_indices, (-1, 2))[copy_indices.clamp(max=max_copy_count - 1)]
        # Frames are gathered, because a slice would specialise a traced program to the loop's length.
        is_exporting = torch.compiler.is_exporting()
        padded_count = (
            torch.sym_max(frame_count, _SLOT_COUNT) if is_exporting else max(frame_count, _SLOT_COUNT)
        )
        padded_indices = torch.arange(padded_count, device=lengths.device).clamp(max=frame_count - 1)
        inputs = images.index_select(1, padded_indices)
        inputs.index_copy_(1, slots, _shift_frames(inputs.index_select(1, slots), frame_indices, 2 * shifts))
        maps, logits = self.predict_maps(inputs)
        unshifted = _shift_frames(maps.index_select(1, slots), slots, -shifts)
        is_same_frame = frame_indices[:, None] == frame_indices[..., None]
        averaging = (is_same_frame & (copy_indices < copy_counts)[:, None]) / copy_counts[..., None]
        maps.index_copy_(1, slots, (averaging @ unshifted.flatten(2)).view_as(unshifted))
        frame_weights = compute_frame_weights(lengths * copy_counts[:, 0], maps.shape[1])
        maps = maps.index_select(1, torch.arange(frame_count, device=lengths.device))
        return maps, (frame_weights[..., None] * logits).sum(1)

    def _predict_strided(
        self, images: Tensor, grey: Tensor, lengths: Tensor, hints: Hints
    ) -> tuple[Tensor, Tensor]:
        """Run `_predict_loops` on every `Hints.stride`-th frame and the last, and interpolate the maps.

        The interpolation weight follows the cumulative change of ``grey``, so no map is blended across a cut.
        """
        if (stride := hints.stride) == 1:
            return self._predict_loops(images, lengths, hints.shortest)
        frame_count, device = images.shape[1], lengths.device
        key_indices = torch.arange(0, frame_count + stride, stride, device=device).minimum(
            lengths[:, None] - 1
        )
        key_counts = (lengths + 2 * stride - 2) // stride
        maps, logits = self._predict_loops(
            take_frames(images, key_indices), key_counts, hints.shortest // stride
        )
        changes = torch.linalg.vector_norm(grey.flatten(2).diff(dim=1), dim=2).square()
        # The sums are taken within each stride, so that a long loop loses no precision.
        grouped_changes = pad(
            changes * make_valid_frame_mask(lengths - 1, frame_count - 1),
            (0, (key_indices.shape[1] - 1) * stride - frame_count + 1),
        )
        grouped_changes = grouped_changes.unflatten(1, (-1, stride))
        fractions = (grouped_changes.cumsum(2) - grouped_changes) / (
            grouped_changes.sum(2, keepdim=True) + 1e-9
        )
        interpolated = maps[:, :-1, None].lerp(maps[:, 1:, None], fractions[..., None, None, None])
        return interpolated.flatten(1, 2)[:, :frame_count], logits

    def observe(self, loops: LoopBatch, hints: Hints) -> FeatureOutput:
        location = locate_ventricle(
            self.localiser, take_frames(loops.frames, loops.sample_indices), loops.sector, hints
        )
        canvas, pose = self.make_crop_grid(
            location.axis if hints.axis is None else hints.axis, location.compute_axes(hints)
        )
        frame_weights = compute_frame_weights(loops.lengths, loops.frames.shape[1])
        inside = canvas.rasterise_polygon(loops.sector)
        images = normalise(canvas.draw(loops.frames), inside, frame_weights, rounded=True)
        grey = block_means(images, 2)[:, :, None]
        maps, logits = self._predict_strided(images, grey, loops.lengths, hints)
        return FeatureOutput(
            canvas=canvas.resize(0.5),
            maps=maps,
            grey=grey,
            handedness=location.compute_handedness(hints),
            pose=pose,
            sizes=maps[:, :, 0].sum((2, 3)),
            views=compute_view_probabilities(location.logits, logits),
            rejection_scores=location.compute_rejection_scores(),
            crop=VentricleCrop(images, inside, similarity.resizing(2, pose).expand_as(pose)),
        )
