"""Print the table of docs/registration.md.

python benchmarks/motion/registration_accuracy.py CAMUS_VALIDATION_DIRECTORY [METHOD ...]
"""

import sys
from functools import partial
from pathlib import Path

import cases
import numpy as np
import peers

import echotorch as et
from echotorch.bench.peers import compute_dis_flow, compute_farneback_flow
from echotorch.motion.measures import dice, end_point_error
from echotorch.motion.methods import METHODS
from echotorch.motion.registration import Registration


def _register_with_echotorch(method, fixed, moving):
    return et.register(fixed, moving, method).displacement


def _run_denoised_demons(fixed, moving, **settings):
    return peers.itk_demons(peers.denoise_image(fixed), peers.denoise_image(moving), **settings)


# Label demons are excluded, because their input is the ground truth.
CONTENDERS = {
    "none": lambda fixed, moving: np.zeros((2, *fixed.shape)),
    **{method: partial(_register_with_echotorch, method) for method in METHODS if method != "label"},
    "itk-plain": _run_denoised_demons,
    "itk-pyramid": partial(_run_denoised_demons, iterations=20, sigma=2.0, levels=3),
    "dis": compute_dis_flow,
    "farneback": compute_farneback_flow,
}


def main(directory, *names):
    seeds = range(1000, 1004)  # the settings were chosen on seeds under 100, and on the training patients
    groups = [list(cases.iter_warped_cases(Path(directory), 12, seeds[0]))]
    groups += [list(cases.iter_simulated_cases(seeds, gap)) for gap in (1, None)]
    labelled = list(cases.iter_labelled_pairs(Path(directory), 12))
    print("| Method | Real, warped | Simulated, next frame | Simulated, ED to ES | Dice | Folded |")
    for name in names or CONTENDERS:
        run, fields, cells = CONTENDERS[name], [], []
        for group in groups:
            registrations = [Registration(run(case.fixed, case.moving)) for case in group]
            errors = [
                end_point_error(f.displacement, c.truth, c.region)
                for f, c in zip(registrations, group, strict=True)
            ]
            fields, cells = fields + registrations, [*cells, f"{np.mean(errors):.2f}"]
        registrations = [Registration(run(frames[1], frames[0])) for frames, _ in labelled]
        mean_dice = np.mean(
            [dice(f.warp_labels(m[0]), m[1]) for f, (_, m) in zip(registrations, labelled, strict=True)]
        )
        folded = [bool(field.jacobian_determinant().min() <= 0) for field in fields + registrations]
        print(
            f"| `{name}` | {' | '.join(cells)} | {mean_dice:.3f} | {sum(folded)} of {len(folded)} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
