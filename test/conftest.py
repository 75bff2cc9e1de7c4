import os
import shutil
import tempfile

from hypothesis import HealthCheck, settings

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

settings.register_profile(
    "afe", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("afe")


def pytest_configure(config):
    """Keep the tests out of the user's object cache. Workers and subprocesses inherit the variable."""
    if "AFE_CACHE_DIR" not in os.environ:
        folder = os.environ["AFE_CACHE_DIR"] = tempfile.mkdtemp(prefix="afe-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
