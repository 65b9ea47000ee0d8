"""`chat`, through a pipe and on a real terminal."""

import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from serving.script import k3_reply

from deltafin_pipe import ChatOptions, Engine, Sampling
from deltafin_pipe.cli.conversation import ChatMessage, load_conversation, save_conversation
from deltafin_pipe.util.errors import InputError
from support.checkpoints import make_granite, make_k3
from support.cli import COMMAND, refusal, run_cli
from support.faults import wait_until
from support.scripted import make_scripted
from support.server import Server, user

FAST = ["--backend", "native", "--threads", "1"]
VERSION_1 = """{"format": "deltafin-pipe conversation", "version": 1, "messages": [
  {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"},
  {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting"}]}"""
# Makes the terminal the command's own, so that Ctrl-C becomes a signal.
OWN_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
PROMPTING = "\x1b[?2004h"  # the line editor asks for bracketed paste


THOUGHT, REPLY = "Let me see now.", "It is a FINE DAY TODAY."
PONDERING = "ABCDEFGHIJKLMNOPQRSTUVWXYZ" * 3


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    scripts = [(user("Well?"), None, k3_reply(THOUGHT, REPLY))]
    scripts.append((user("Ponder"), None, k3_reply(PONDERING, REPLY)))
    return make_scripted(tmp_path_factory.mktemp("reciter"), "k3", scripts)


@pytest.fixture(scope="module")
def server(reciter):
    with Server(reciter, "--api-key", "secret", *slowly(reciter)) as running:
        yield running


@pytest.fixture(params=["here", "on a server"])
def anywhere(request, reciter):
    """The arguments that reach the reciter, at a pace that leaves time to press keys."""
    if request.param == "here":
        return [reciter, *FAST, *slowly(reciter)]
    return [
        "--server",
        f"127.0.0.1:{request.getfixturevalue('server').port}",
        "--api-key",
        "secret",
    ]


def slowly(model):
    return ["--drive", f"{model},limit=10MB/s", "--cache", 0, "--draft", "off"]


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return make_granite(tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return make_k3(tmp_path_factory.mktemp("k3"))


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.unread = fd, process, b""

    def expect(self, text):
        deadline, wanted = time.monotonic() + 120, text.encode()
        while wanted not in self.unread:
            assert time.monotonic() < deadline, self.unread
            if select.select([self.fd], [], [], 1)[0]:
                self.unread += os.read(self.fd, 4096)
        before, _, self.unread = self.unread.partition(wanted)
        return before.decode(errors="replace")

    def press(self, keys):
        os.write(self.fd, keys.encode())

    def enter(self, keys):
        self.expect(PROMPTING)
        self.press(keys + "\r")

    def leave(self):
        self.expect(PROMPTING)
        self.press("\x04")
        self.expect("\x1b[?2004l")
        return self.process.wait(60)


@contextmanager
def terminal(*args):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", OWN_TERMINAL, *COMMAND, "chat", *map(str, args)]
    command += [] if "--server" in args else FAST
    env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(command, stdin=theirs, env=env) as process:
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)


def said(path, role="user"):
    return [message.content for message in load_conversation(path) if message.role == role]


def test_lines_can_be_edited_and_recalled_also_after_a_restart(granite, private_home):
    with terminal(granite, "--max-new", 3, "--context", 128) as chat:
        chat.enter("Helo\x1b[Dl")  # Left
        chat.enter("one\x1b\rtwo")  # Alt-Enter
        chat.enter("/nonsense")
        chat.expect("see /help")
        chat.enter("x" * 200)
        chat.expect("larger --context")
        chat.expect(PROMPTING)
        chat.press("/un\t")
        chat.expect("do")
        chat.press("\r")
        chat.enter("dropped\x03")
        chat.expect("Ctrl-D")
        chat.enter("again")
        assert chat.leave() == 0
    last = private_home / "chat" / "last.json"
    assert said(last) == ["Hello", "again"]
    assert "+one\n+two" in (last.parent / "history").read_text()
    with terminal(granite, "--max-new", 3, "--resume") as chat:
        chat.expect("> again")
        chat.expect(PROMPTING)
        chat.expect(">")
        chat.press("\x1b[A")  # Up
        chat.expect("again")
        chat.press("!\r")
        assert chat.leave() == 0
    assert said(last) == ["Hello", "again", "again!"]
    assert {path.stat().st_mode & 0o777 for path in last.parent.iterdir()} == {0o600}


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(k3, tmp_path, private_home):
    with terminal(k3, *slowly(k3), "--sampling", "greedy", "--no-history") as chat:
        for question in ("Hello", "world"):
            chat.enter(question)
            chat.expect("prefill")
            chat.expect("\x1b[?25h")  # the bar is gone
            chat.expect("\x1b[2m")  # thinking is dim
            chat.press("\x03")
            chat.expect("Stopped.")
        chat.enter(f"/save {tmp_path / 'talk.json'}")
        assert chat.leave() == 0
    messages = load_conversation(tmp_path / "talk.json")
    assert [m.role for m in messages] == ["user", "assistant"] * 2
    assert messages[1].reasoning_content
    assert not (private_home / "chat").exists()


def test_piped_lines_are_turns_that_reuse_state_and_match_the_api(granite, tmp_path):
    file = tmp_path / "talk.json"
    args = ["chat", granite, *FAST, "--max-new", 6, "--conversation", file, "--stats"]
    done = run_cli(*args, "--system", "Be brief", input="Hello\n\n//etc\r\n", text=True)
    assert done.returncode == 0, done.stderr
    messages = json.loads(file.read_text())["messages"]
    assert said(file) == ["Hello", "/etc"]
    with Engine(granite, backend="native") as engine:
        answers = [engine.generate(messages[:end], max_new=6) for end in (2, 4)]
    assert said(file, "assistant") == [answer.text for answer in answers]
    assert done.stdout.split() == "\n".join(answer.text for answer in answers).split()
    first, second = map(int, re.findall(r"(\d+) tokens reused", done.stderr))
    assert first == 0 and second >= len(answers[0].prompt_ids)


def test_bytes_that_are_not_utf8_are_saved_as_the_model_reads_them(tmp_path):
    save_conversation(tmp_path / "talk.json", [ChatMessage("user", os.fsdecode(b"caf\xe9"))])
    assert said(tmp_path / "talk.json") == ["caf\ufffd"]


def test_a_question_left_open_is_answered_with_thinking_kept_off_standard_output(k3, tmp_path):
    file, saved = tmp_path / "talk.json", json.loads(VERSION_1)
    saved["messages"].append({"role": "user", "content": "world"})
    file.write_text(json.dumps(saved))
    flags = "--max-new", 4, "--sampling", "greedy", "--conversation", file
    done = run_cli("chat", k3, *FAST, *flags, input="")
    *_, question, answer = load_conversation(file)
    assert (question.content, answer.role, done.stdout) == ("world", "assistant", "")
    assert answer.reasoning_content.split()[0] in done.stderr


def test_a_full_context_is_explained_and_nothing_is_lost(granite, tmp_path):
    file = tmp_path / "talk.json"
    args = ["chat", granite, *FAST, "--context", 24, "--conversation", file]
    done = run_cli(*args, input="Hello\nworld\n")
    cut, refused = done.stderr.splitlines()
    assert "cut off" in cut and "room for 24" in refused and "--context" in refused
    assert done.returncode == 1 and said(file) == ["Hello"]


def test_version_1_opens_and_other_files_are_refused_untouched(granite, tmp_path):
    file = tmp_path / "talk.json"
    file.write_text(VERSION_1)
    assert load_conversation(file)[2] == ChatMessage("assistant", "Hi", "A greeting")
    file.write_text(VERSION_1.replace('"version": 1', '"version": 3'))
    with pytest.raises(InputError, match="upgrade"):
        load_conversation(file)
    file.write_text("my notes")
    assert "not a saved conversation" in refusal("chat", granite, "--conversation", file, input="")
    assert "exists" in refusal("chat", granite, *FAST, input=f"/save {file}\n")
    assert file.read_text() == "my notes"
    assert "no earlier conversation" in refusal("chat", granite, "--resume", input="")


def test_what_another_chat_saved_meanwhile_is_not_overwritten(granite, tmp_path):
    file = tmp_path / "talk.json"
    with terminal(granite, "--max-new", 2, "--conversation", file, "--no-history") as chat:
        chat.expect("/help lists")
        file.write_text(VERSION_1)
        chat.enter("world")
        chat.expect("something else")
        chat.enter(f"/save {tmp_path / 'ours.json'}")
        assert chat.leave() == 0
    assert (file.read_text(), said(tmp_path / "ours.json")) == (VERSION_1, ["world"])


def test_settings_change_between_turns_and_retry_replaces_the_answer(k3, tmp_path):
    file = tmp_path / "talk.json"
    lines = [
        "/sampling greedy",
        "Hello",
        "/system Be brief",
        "/thinking off",
        "/thinking",
        "/system",
    ]
    lines += ["/sampling model top-k=50 seed=3", "/retry", "/stats"]
    done = run_cli(
        "chat", k3, *FAST, "--max-new", 6, "--conversation", file, input="\n".join(lines)
    )
    assert done.returncode == 0, done.stderr
    system, question, answer = json.loads(file.read_text())["messages"]
    assert system == {"role": "system", "content": "Be brief"}
    sampling = Sampling(temperature=1.0, top_p=0.95, top_k=50, seed=3)
    with Engine(k3, backend="native") as engine:
        chat = ChatOptions(thinking=False)
        expected = engine.generate([system, question], max_new=6, sampling=sampling, chat=chat)
    assert answer == {"role": "assistant", "content": expected.text}
    assert "Sampling is greedy." in done.stderr and done.stderr.count("Thinking is off.") == 2
    assert done.stderr.count("tokens reused") == 1 and "the same answer" in done.stderr


def test_on_a_terminal_sampling_is_the_models_and_a_bad_change_changes_nothing(k3):
    with terminal(k3, "--no-history") as chat:
        for line, complaint in [
            ("/sampling temperature=0.5 top_p=7", "from 0 to 1"),
            ("/sampling top_k=0.5", "whole number"),
            ("/sampling hot", "not a sampling setting"),
            ("/thinking hard", "not a thinking level"),
            ("/retry", "nothing to answer again"),
            ("/stats", "no statistics yet"),
        ]:
            chat.enter(line)
            chat.expect(complaint)
        chat.enter("/sampling")
        chat.expect("Sampling is temperature=1.0 top_p=0.95.")
        assert chat.leave() == 0


def test_every_conversation_is_kept_listed_and_resumed(granite, private_home):
    folder = private_home / "chat"
    folder.mkdir()
    (folder / "last.json").write_text(VERSION_1)
    with terminal(granite, "--max-new", 2) as chat:
        for line in ("first", "/clear", "second\x1b\rline", "/list"):
            chat.enter(line)
        assert re.search(
            r"3 .* Hello\s+2 .* first\s+1 .* second line", chat.expect("line\x1b[0m") + "line"
        )
        chat.enter("/load 3")
        chat.enter("more")
        assert chat.leave() == 0
    with terminal(granite, "--max-new", 2) as chat:
        chat.enter("third")
        wait_until(lambda: len(load_conversation(folder / "last.json")) == 2)
        (folder / "last.json").write_text(VERSION_1)  # as a second chat might
        chat.enter("fourth")
        chat.expect("goes on in")
        assert chat.leave() == 0
    assert run_cli("chat", granite, *FAST, "--max-new", 2, "--conversation", 4, input="on").stdout
    kept = sorted(said(path) for path in folder.glob("2*.json"))
    assert kept == [
        ["Hello"],
        ["Hello", "more"],
        ["first"],
        ["second\nline", "on"],
        ["third", "fourth"],
    ]
    assert len(run_cli("chat", "--list").stdout.splitlines()) == 1 + len(kept)
    assert "no conversation 9" in refusal("chat", granite, "--conversation", 9, input="")


def test_files_join_the_next_question(granite, tmp_path):
    (tmp_path / "my notes").write_bytes("ü\r\n".encode("utf-8-sig"))
    (tmp_path / "b").write_text("b")
    (tmp_path / "long").write_text("x" * 300)
    lines = [
        "/file b",
        "/undo",
        "/file my notes",
        "/file my\\ notes b",
        "Why?",
        "So?",
        "/file long",
    ]
    flags = *FAST, "--max-new", 2, "--context", 300, "--conversation", "talk"
    done = run_cli("chat", granite, *flags, input="\n".join(lines), cwd=tmp_path)
    notes = "my notes:\n```\nü\n```\n\n"
    assert said(tmp_path / "talk") == [notes * 2 + "b:\n```\nb\n```\n\nWhy?", "So?"]
    assert "with that attached" in done.stderr.splitlines()[-1] and done.returncode == 1


def test_continue_finishes_an_answer_that_was_cut_off_in_its_thinking(anywhere, tmp_path):
    lines = "Well?\n/continue\n/continue\n/stats\n"
    flags = "--max-new", 9, "--conversation", tmp_path / "talk", "--sampling", "greedy"
    done = run_cli("chat", *anywhere, *flags, input=lines)
    assert "still thinking. /continue goes on" in done.stderr and "tokens reused" in done.stderr
    _, answer = load_conversation(tmp_path / "talk")
    assert (
        answer.reasoning_content == THOUGHT and answer.content and REPLY.startswith(answer.content)
    )


def test_an_answer_is_counted_live_and_what_is_typed_meanwhile_waits(anywhere, tmp_path):
    with terminal(*anywhere, "--conversation", tmp_path / "talk", "--no-history") as chat:
        chat.enter("Well?")
        shown = chat.expect(" tok/s. Ctrl-C stops.")
        chat.press("\x1b[200~@@\r##\x1b[201~")  # a paste
        shown += chat.expect("> @@ ##")
        chat.press("\x03")
        shown += chat.expect("/continue goes on")
        above_the_footer = re.sub(r"(?s)\x1b7.*?(\x1b8|$)", "", shown.replace("> @@ ##", ""))
        assert "@" not in above_the_footer and re.search(r"\d+ tokens in \d+ s", shown)
        chat.expect(PROMPTING)
        chat.press("!\r")
        wait_until(lambda: said(tmp_path / "talk") == ["Well?", "@@\n##!"])


def test_stats_shows_the_drives_below_an_answer_that_stays_whole(anywhere):
    with terminal(*anywhere, "--stats", "--no-history", "--sampling", "greedy") as chat:
        chat.enter("Well?")
        shown = chat.expect("tokens reused")
        assert chat.leave() == 0
    footers = "".join(re.findall(r"(?s)\x1b7.*?\x1b8", shown))
    assert re.search(r"reciter\d* .*MB/s.* ok", footers) and re.search(r"decode \d+ of", footers)
    above = re.sub(r"(?s)\x1b7.*?\x1b8|\x1b[DM]|\x1b\[[\d;?]*[a-zA-Z]", "", shown)
    assert f"{THOUGHT}\r\n{REPLY}\r\n" in above


def test_ctrl_n_or_a_budget_ends_the_thinking_and_the_answer_follows(anywhere, tmp_path):
    flags = "--conversation", tmp_path / "talk", "--no-history", "--sampling", "greedy"
    with terminal(*anywhere, *flags, "--max-new", 60) as chat:
        chat.enter("Ponder")
        chat.expect("Ctrl-N answers now")
        chat.press("\x0e")
        chat.expect(PROMPTING)
        hurried = load_conversation(tmp_path / "talk")[-1]
        chat.press("/thinking 3\r")
        chat.expect("for up to 3 tokens")
        chat.enter("/retry")
        assert chat.leave() == 0
    limited = load_conversation(tmp_path / "talk")[-1]
    assert hurried.content and PONDERING.startswith(hurried.reasoning_content)
    assert limited.content and limited.reasoning_content == PONDERING[:3]


def test_a_server_stops_answering_when_its_chat_is_closed(server):
    flags = "--server", f"http://127.0.0.1:{server.port}/v1/", "--api-key", "secret", "--stats"
    with terminal(*flags, "--no-history", "--sampling", "greedy") as chat:
        chat.enter("Well?")
        chat.expect("Ctrl-C stops")
        chat.expect("Bottleneck")
        chat.process.terminate()
        chat.expect("\x1b[?2004l")
        assert chat.process.wait(30) == 143
    server.wait_until_idle()
    assert server.metric("sequences_finished_total", {"x-api-key": "secret"}, reason="cancelled")


def test_a_server_that_cannot_be_used_is_explained(server, reciter):
    here = f"127.0.0.1:{server.port}"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for words, cause in [
            ([here], "needs its API key"),
            ([here, "--memory", "1GB"], "--memory"),
            ([here, reciter], "MODEL cannot go with --server"),
            ([f"ftp://{here}"], "is not a URL"),
            ([f"127.0.0.1:{deaf.getsockname()[1]}"], "cannot reach"),
        ]:
            assert cause in refusal("chat", "--server", *words, input="Hi")
