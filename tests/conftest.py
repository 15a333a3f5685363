import importlib.metadata
import os

# Before JAX starts. Simulated devices are set up in subprocesses, by the tests that need them.
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Nearly every program here runs once, on a few numbers, so optimising it would take most of the
# time. `make test-floors` and `make test-newest` turn this off.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it lacks.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import hypothesis
import jax
import pytest
import zoo

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(params=zoo.TREES)
def name(request):
    """The name of each tree in the zoo."""
    return request.param


@pytest.fixture
def tree(name):
    return zoo.make(name)


@pytest.fixture
def strict():
    """Make any implicit promotion an error."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
