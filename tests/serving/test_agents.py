"""Real agents, set up as docs/clients.md says. A test is skipped unless its agent is installed.

The replies are scripted (see puppet.py). The agents get an empty home and no other environment.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from serving.script import element, k3_reply

from support.checkpoints import make_k3
from support.server import Server

KEY = "sesame"


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet")
    command = [sys.executable, Path(__file__).with_name("puppet.py"), folder]
    options = ("--context", 200_000, "--sequences", 2, "--api-key", KEY)
    with Server(
        make_k3(folder / "k3", max_position_embeddings=200_000), *options, command=command
    ) as server:
        server.folder, server.url = folder, f"http://127.0.0.1:{server.port}"
        yield server


def calling(tool, **arguments):
    parts = "".join(
        element("argument", value, f' key="{key}" type="string"')
        for key, value in arguments.items()
    )
    return k3_reply(f"Try {tool}.", "", element("tools", element("call", parts, f' tool="{tool}"')))


def run(puppet, folder, command, replies, **environment):
    """The agent's output and its last prompt, which must go on from the one before."""
    (puppet.folder / "replies.json").write_text(json.dumps(replies))
    (log := puppet.folder / "prompts.jsonl").write_text("")
    (home := folder / "home").mkdir(exist_ok=True)
    environment |= {"HOME": str(home), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    *_, earlier, last = map(json.loads, log.read_text().splitlines())
    earlier = earlier.partition('type="tool-choice"')[0].rpartition("<|open|>message")[0]
    assert last.startswith(earlier), "the prefix cache would miss"
    assert all(reply.partition("<|close|>")[0] in last for reply in replies[:-1]), "lost thinking"
    return done.stdout, last


SMALLEST_AGENT = """
import openai

ask = openai.OpenAI().chat.completions.create
tools = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]
messages = [{"role": "user", "content": "What shall I wear in Oslo?"}]
while (reply := ask(model="k3", messages=messages, tools=tools).choices[0].message).tool_calls:
    messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain"}]
print(reply.content)
"""


def test_an_agent_that_needs_no_installing(puppet, tmp_path):
    """CI has none of the others, so this shows when the puppet no longer fits the server."""
    said, prompt = run(
        puppet,
        tmp_path,
        [sys.executable, "-c", SMALLEST_AGENT],
        [calling("sky", city="Oslo"), k3_reply("So.", "Take a coat.")],
        OPENAI_BASE_URL=f"{puppet.url}/v1",
        OPENAI_API_KEY=KEY,
    )
    assert said.strip() == "Take a coat." and "Rain" in prompt


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not on the PATH")


def codex(puppet, folder, replies, *options):
    (settings := folder / "home/.codex").mkdir(parents=True)
    (settings / "config.toml").write_text(f"""
        model = "kimi-k3"
        model_provider = "deltafin-pipe"
        model_context_window = 200000
        check_for_update_on_startup = false
        web_search = "disabled"
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false

        [model_providers.deltafin-pipe]
        name = "deltafin-pipe"
        base_url = "{puppet.url}/v1"
        wire_api = "responses"
        env_key = "DELTAFIN_PIPE_API_KEY"
    """)
    command = [installed("codex"), "exec", "--skip-git-repo-check", *options, "See to sky.txt"]
    return run(puppet, folder, command, replies, DELTAFIN_PIPE_API_KEY=KEY)


@pytest.mark.slow
def test_codex_runs_a_command(puppet, tmp_path):
    (tmp_path / "sky.txt").write_text("It rains in Oslo.")
    replies = [calling("exec_command", cmd="cat sky.txt"), k3_reply("So.", "Take a coat.")]
    said, prompt = codex(puppet, tmp_path, replies)
    assert said.strip() == "Take a coat." and "It rains in Oslo." in prompt


@pytest.mark.slow
def test_codex_applies_a_patch_with_its_custom_tool(puppet, tmp_path):
    """It offers that tool only to models whose names it knows."""
    patch = '*** Begin Patch\n*** Add File: sky.txt\n+"Rain" ☔\n*** End Patch'
    replies = [calling("apply_patch", input=patch), k3_reply("So.", "Done.")]
    codex(puppet, tmp_path, replies, "--model", "gpt-5.5", "--sandbox", "workspace-write")
    assert (tmp_path / "sky.txt").read_text() == '"Rain" ☔\n'


@pytest.mark.slow
def test_claude_code_reads_a_file(puppet, tmp_path):
    (note := tmp_path / "sky.txt").write_text("It rains in Oslo.")
    said, prompt = run(
        puppet,
        tmp_path,
        [installed("claude"), "-p", "Read sky.txt"],
        [calling("Read", file_path=str(note)), k3_reply("So.", "Take a coat.")],
        ANTHROPIC_BASE_URL=puppet.url,
        ANTHROPIC_AUTH_TOKEN=KEY,
        ANTHROPIC_MODEL="kimi-k3",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS="200000",
        CLAUDE_ENABLE_STREAM_WATCHDOG="0",
        API_TIMEOUT_MS="86400000",
        DISABLE_AUTOUPDATER="1",
    )
    assert said.strip() == "Take a coat." and "It rains in Oslo." in prompt


AGENT = """
import sys
from pydantic import BaseModel
from pydantic_ai import Agent

class Advice(BaseModel):
    wear: str

agent = Agent(sys.argv[1], output_type=Advice)

@agent.tool_plain
def sky(city: str) -> str:
    return f"It rains in {city}."

print(repr(agent.run_sync("What shall I wear in Oslo?").output))
"""


@pytest.mark.slow
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai_gets_its_output_type(puppet, tmp_path, provider):
    python = installed("python")
    if subprocess.run([python, "-c", "import pydantic_ai"], capture_output=True).returncode:
        pytest.skip("the python on the PATH lacks pydantic-ai")
    said, prompt = run(
        puppet,
        tmp_path,
        [python, "-c", AGENT, f"{provider}:kimi-k3"],
        [calling("sky", city="Oslo"), calling("final_result", wear="a coat")],
        OPENAI_BASE_URL=f"{puppet.url}/v1",
        OPENAI_API_KEY=KEY,
        ANTHROPIC_BASE_URL=puppet.url,
        ANTHROPIC_API_KEY=KEY,
    )
    assert said.strip() == "Advice(wear='a coat')" and "It rains in Oslo." in prompt
