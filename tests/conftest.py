import multiprocessing
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from s3_server import ENVIRONMENT, S3Server

from graphrecord import Reader, convert_files

os.environ.update(ENVIRONMENT)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# Python 3.14 starts workers from a fork server. Preload these, as a user's script would.
# The server ignores a module that is not installed.
multiprocessing.set_forkserver_preload(["torch", "torch_geometric", "graphrecord.loading.dataset"])

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """Directory of real files from public repositories, located next to the checkout."""
    directory = ROOT.parent / "shared" / "data"
    assert directory.is_dir(), f"These tests need the real data files in {directory}."
    return directory


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def convert(tmp_path):
    def convert_and_read(path, **options):
        convert_files(path, tmp_path / "out.tfrecord", workers=1, overwrite=True, **options)
        return list(Reader(tmp_path / "out.tfrecord"))

    return convert_and_read


@pytest.fixture
def write_input_file(tmp_path):
    def write_file(content, name="model.pdb"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"Skips are not allowed: {report.longrepr}"
    return report


pytest_make_collect_report = pytest_runtest_makereport
