"""Times whole epochs, including their start and the GPU's last kernel."""

import statistics
import time
from collections.abc import Callable

import torch

RunEpoch = Callable[[], int]  # Returns the number of graphs.


def compare_rates(title: str, contenders: dict[str, RunEpoch], pass_count: int) -> dict[str, float]:
    """Print and return each contender's median graphs per second. The contenders take turns."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    counts = set()
    for _ in range(pass_count + 1):
        for name, run_epoch in contenders.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            counts.add(count := run_epoch())
            torch.cuda.synchronize()
            rates[name].append(count / (time.perf_counter() - start))
    assert len(counts) == 1, f"the contenders' epochs differ in size: {counts}"
    print(f"\n{title}, graphs per second")
    medians = {name: statistics.median(timed) for name, (_, *timed) in rates.items()}
    for name, (_, *timed) in rates.items():
        print(f"  {name:<40}{medians[name]:>11,.0f}  ({min(timed):,.0f} to {max(timed):,.0f})")
    return medians


def print_ratio(label: str, rates: dict[str, float], name: str, peer_prefix: str) -> None:
    best_peer = max(rate for peer, rate in rates.items() if peer.startswith(peer_prefix))
    print(f"  {label}: {rates[name] / best_peer:.2f}", flush=True)
