"""Times the epoch planner for one worker of one rank, on synthetic protein sizes.

Usage: python tools/plan_scale.py [GRAPHS [RANKS]]
"""

import argparse
import multiprocessing
import time

import numpy as np
import psutil

from graphrecord.loading.plan.epoch import EpochPlan, PlanConfig, Population, StepPlan

CASES = {
    "batch_size=32": PlanConfig(True, batch_size=32),
    "max_nodes=16384": PlanConfig(True, max_nodes=16384),
    "max_nodes=2048": PlanConfig(True, max_nodes=2048),
    "batch_size=32, bucket": PlanConfig(True, batch_size=32, bucket=True),
    "max_nodes=16384, bucket, padded": PlanConfig(True, max_nodes=16384, bucket=True, padded=True),
}


def measure_case(name: str, population: Population, rank_count: int) -> None:
    initial_bytes, start = psutil.Process().memory_full_info().uss, time.process_time()
    epoch = EpochPlan(population, CASES[name], 0)
    steps = StepPlan(epoch, rank_count)
    plan_end = time.process_time()
    timed_step_count = min(steps.count, 1000)
    for step in range(timed_step_count):
        epoch.get_range_positions(*steps.get_index_range(step, 0))
    seconds_per_step = (time.process_time() - plan_end) / timed_step_count
    added_bytes = psutil.Process().memory_full_info().uss - initial_bytes
    print(
        f"{name:34}{steps.count:>9,}{plan_end - start:>10.2f}"
        f"{seconds_per_step * 1e3:>11.2f}{added_bytes / 1e6:>9.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="?", type=int, default=200_000_000)
    parser.add_argument("ranks", nargs="?", type=int, default=512)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    sample = np.random.default_rng(0).lognormal(5.6, 0.6, 1 << 20).clip(16, 2000).astype(np.uint16)
    population = Population(options.graphs, None, np.resize(sample, options.graphs))
    print(f"{'':34}{'steps':>9}{'plan, s':>10}{'a step, ms':>11}{'MB':>9}", flush=True)
    for name in options.cases:
        arguments = name, population, options.ranks
        worker = multiprocessing.Process(target=measure_case, args=arguments)
        worker.start()
        worker.join()


if __name__ == "__main__":
    main()
