"""The counts of operations and bytes, checked without a GPU."""

import pytest
import torch

from benchmarks import counts
from benchmarks.hot_loops import prepare_stream_frame
from echotorch.bench.counts import count_traffic


def test_counts_match_closed_form():
    matrix, row = torch.empty(8, 4, device="meta"), torch.empty(1, 8, device="meta")
    actual = counts.count_work(lambda: matrix @ matrix.T + row.expand(8, 8))
    assert actual == {"operations": 2, "bytes": 4 * (32 + 32 + 64 + 64 + 8 + 64), "flops": 2 * 8 * 8 * 4}


def test_stream_frame_bytes_agree_on_meta_and_cpu():
    on_meta, on_cpu = (count_traffic(prepare_stream_frame(device, 1), device) for device in ("meta", "cpu"))
    assert on_meta["bytes"] == pytest.approx(on_cpu["bytes"], rel=0.05)
