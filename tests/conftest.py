import gc
import os

from hypothesis import HealthCheck, settings

from tests.corpora import small_parts  # noqa: F401 - a fixture
from tests.object_store import bucket  # noqa: F401 - a fixture
from tests.stored_data import run  # noqa: F401 - a fixture

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),  # subclasses share properties; fixtures are read-only
)
settings.load_profile("seeded")

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
gc.set_threshold(100_000)  # each full collection walks every cached vocabulary
