"""The operations and bytes of one call. ``python -m benchmarks.counts`` gives those of the hot loops."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.hot_loops import HOT_LOOPS
from echotorch.bench.counts import count_traffic


def count_work(function):
    """Return the operations, bytes and FLOPs of ``function`` on the meta device.

    Only matrix products and convolutions count as FLOPs.
    """
    with FlopCounterMode(display=False) as flop_counter, torch.no_grad():
        function()  # also fills any cache
    return {**count_traffic(function, "meta"), "flops": flop_counter.get_total_flops()}


def main():
    print("| Call | Operations | MB moved | MFLOP in products |\n|---|---|---|---|")
    for name, (build, batch_sizes) in HOT_LOOPS.items():
        for batch_size in batch_sizes:
            operations, byte_count, flops = count_work(build("meta", batch_size)).values()
            print(f"| {name}, {batch_size} | {operations:,} | {byte_count / 1e6:,.1f} | {flops / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
