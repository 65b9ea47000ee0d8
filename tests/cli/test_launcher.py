import shutil
import subprocess
from pathlib import Path


def test_the_launcher_works_through_a_link_on_the_path(tmp_path):
    checkout = tmp_path / "a checkout"
    scripts = {"scripts/setup": "echo set up", ".venv/bin/deltafin-pipe": 'echo "$2"'}
    for name, body in scripts.items():
        (script := checkout / name).parent.mkdir(parents=True)
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
    launcher = shutil.copy(Path(__file__).parents[2] / "deltafin-pipe", checkout)
    (tmp_path / "link").symlink_to(launcher)
    assert subprocess.check_output([tmp_path / "link", "run", "a b"]) == b"set up\na b\n"
