import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["mixres_device.cli", "mixres_device.control.sandbox"])
def test_the_agent_and_a_models_trial_load_no_library_that_only_draws_or_prints(module):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "rich"} & set(loaded)
