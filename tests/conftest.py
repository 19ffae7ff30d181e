import gc
import os
from importlib.metadata import version

# No test may ask a cloud metadata server for anything.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["MESHLOOM_VERIFY"] = "1"
# TensorFlow imports Keras, which then keeps its backend.
os.environ["KERAS_BACKEND"] = "jax"
# libtpu otherwise takes a lock for the whole machine, and tests run side by side.
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
# OpenBLAS's other threads spin for a while in each new process, and after each product.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The tests spend their time generating machine code for tiny arrays. These flags cut that about tenfold, and
# leave partitioning, collectives and buffer assignment as they are. Set XLA_FLAGS to run without them.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false"
    * version("jaxlib").startswith("0.10."),
)

import jax
import pytest
from hypothesis import HealthCheck, settings

# JAX makes many objects that live long, which Python by default looks through again and again.
gc.set_threshold(100_000)

jax.config.update("jax_num_cpu_devices", 8)

EVERYTHING = bool(os.environ.get("MESHLOOM_TEST_ALL"))

settings.register_profile(
    "quick",
    max_examples=25 if EVERYTHING else 16,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def _collect_only_what_this_module_makes():
    """What is alive between modules is code and JAX's caches, and no later collection need look through it."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive") and not EVERYTHING:
            item.add_marker(pytest.mark.skip("runs with MESHLOOM_TEST_ALL=1"))
