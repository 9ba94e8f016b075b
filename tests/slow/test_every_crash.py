"""Inject each failure mode at each step of each kind of overwrite."""

import pytest
from fault_injection import (
    FAILURE_MODES,
    OVERWRITE_SCENARIOS,
    convert_letters,
    enter_empty_directory,
    inject_failure_at_each_step,
    inject_failure_during_recovery,
    write_letters,
)

CASES = [
    (write_letters, change, failure_mode)
    for change in OVERWRITE_SCENARIOS
    for failure_mode in FAILURE_MODES
]
# The converter commits like a Writer but takes many more steps, so it gets fewer cases.
CASES += [(convert_letters, "same shards", failure_mode) for failure_mode in FAILURE_MODES]
CASES += [
    (convert_letters, "single to shards", "kill"),
    (convert_letters, "shards to single", "full disk"),
]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    enter_empty_directory(tmp_path, monkeypatch)


@pytest.mark.parametrize(("write_output", "change", "failure_mode"), CASES)
def test_overwrite_is_atomic_under_failure_at_each_step(write_output, change, failure_mode):
    inject_failure_at_each_step(write_output, change, failure_mode)


@pytest.mark.parametrize("change", ["same shards", "single to shards", "shards to single"])
def test_recovery_tolerates_second_failure(change):
    inject_failure_during_recovery(change)
