import sys

import pytest
import zoo


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_each_limit_holds_under_a_cap_on_memory(tmp_path):
    script = zoo.ROOT / "tests/processes/limits.py"
    assert zoo.python(script, cwd=tmp_path, JAX_PLATFORMS="cpu") == "ok\n"
