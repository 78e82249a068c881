import subprocess
import sys


def test_a_program_that_prints_no_table_or_bar_does_not_load_rich():
    script = "import sys, mixres_shared.command_line; sys.exit('rich.console' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
