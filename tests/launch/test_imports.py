import subprocess
import sys


def test_the_launcher_waits_for_no_model_library():
    program = "import sys, mopd.api, mopd.cli, mopd.launch.local.run; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
