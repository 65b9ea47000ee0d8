"""Every command in the README is run: by CI as written, or here against a tiny K3 on a mock Hub."""

import os
import re
import shlex
from pathlib import Path

import pytest

from support import mock_hub
from support.cli import run_cli

ROOT = Path(__file__).parents[2]
K3 = "moonshotai/Kimi-K3"
LAUNCHER = "./deltafin-pipe"


def commands(text):
    """Each line's words, without comments or a redirection of its output."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [[word for word in words if not word.startswith(">")] for words in lines if words]


def readme_commands():
    blocks = re.findall(
        r"^```(?:sh|bash|console)\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S
    )
    return commands("".join(blocks))


@pytest.mark.parametrize("file", [".ci/run", ".github/workflows/readme.yml"])
def test_ci_runs_the_readmes_commands_before_any_other_set_up(file):
    wanted = [words for words in readme_commands() if K3 not in words]
    assert len(wanted) >= 2
    set_up = re.compile(r"deltafin-pipe|scripts/|\.venv|pip|apt-get|brew|uv")
    ran = [words for words in commands((ROOT / file).read_text()) if set_up.search(" ".join(words))]
    assert ran[0] == wanted[0]
    for words in wanted:
        assert words in ran, f"{file} does not run `{shlex.join(words)}`"
        # The launcher sets up nothing that the README's first command has not.
        assert all(
            earlier[0] == LAUNCHER or earlier in wanted for earlier in ran[: ran.index(words)]
        )


def test_the_commands_for_k3(small_k3, tmp_path, monkeypatch):
    """As written, except that the drives' folders are not under /Volumes."""
    monkeypatch.setattr(mock_hub, "REPO", K3)
    hub, printed = mock_hub.MockHub(small_k3), {}
    env = os.environ | mock_hub.hub_environment(hub.url, tmp_path / "hf")
    try:
        for launcher, *words in (words for words in readme_commands() if K3 in words):
            assert launcher == LAUNCHER
            words = [word.replace("/Volumes", str(tmp_path)) for word in words]
            for folder in (word for word in words if word.startswith(str(tmp_path))):
                Path(folder).mkdir(parents=True, exist_ok=True)
            done = run_cli(*words, env=env, input="Hello\n")
            assert done.returncode == 0, done.stderr
            printed[words[0]] = done.stdout + done.stderr
    finally:
        hub.close()
    assert all(printed[name].strip() for name in ("plan", "pull", "chat"))
    assert all(list(tmp_path.glob(f"{drive}/**/layer-*")) for drive in "AB")
