import io
import os
import pty
import select
import shutil
import signal
import subprocess
import sys

import pytest

import infini
from infini.cli import generating, main
from infini.engine.runner import Runner
from infini.loaders.text import Text
from tests.support.models import edit_json, save_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), max_position_embeddings=200)
    return folder


@pytest.fixture
def chat(folder, capsys, monkeypatch):
    def run(typed, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        capsys.readouterr()
        assert main(["chat", "--model", str(folder), "--max-tokens=6", *flags]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def conversations(monkeypatch):
    """The contents of the messages that each rendering of the template was given."""
    seen, encode = [], Text.encode_chats

    def spy(self, conversations):
        seen.append([message["content"] for message in conversations[0]])
        return encode(self, conversations)

    monkeypatch.setattr(Text, "encode_chats", spy)
    return seen


def test_it_answers_each_line_and_keeps_the_cache(chat, folder, monkeypatch):
    llm, system = infini.LLM(folder), "s" * 64
    messages = [{"role": "system", "content": system}]
    for line in ("Hello", "b\N{REPLACEMENT CHARACTER}"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": llm.chat(messages, max_tokens=6)[0].text})
    starts, forward = [], Runner.forward
    monkeypatch.setattr(
        Runner,
        "forward",
        lambda self, chunks: (starts.append(chunks[0].start), forward(self, chunks)),
    )
    output, _ = chat(b"\xef\xbb\xbfHello\r\n\r\nb\xff", "--system", system)
    assert output == "".join(message["content"] + "\n" for message in messages[2::2])
    assert starts.count(0) == 1
    assert min(starts[1:]) >= len(system)


def test_the_flags_override_the_models_settings(chat, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    edit_json(copy / "generation_config.json", do_sample=True, temperature=5.0)
    drawn = chat(b"a", "--model", str(copy), "--seed=1").out
    assert drawn == chat(b"a", "--temperature=5", "--seed=1").out
    assert drawn != chat(b"a", "--model", str(copy), "--temperature=0").out


def test_ctrl_c_stops_the_answer_and_the_model_knows_its_start(chat, conversations, monkeypatch):
    shown = []

    def show(text):
        shown.append(text)
        if len(shown) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(generating, "show", show)
    chat(b"a\nb\n")
    assert len(shown) == 3 + 6
    assert conversations == [["a"], ["a", "".join(shown[:3]), "b"]]


def test_a_conversation_may_outgrow_the_context(chat, conversations):
    lines = [b"a" * 70, b"b" * 70, b"x" * 200, b"c" * 70]
    _, errors = chat(b"\n".join(lines), "--system=s", status=1)
    assert "this message is left out: the prompt has 206 tokens" in errors
    assert errors.count("the oldest 2 messages are forgotten") == 1
    assert [conversations[-1][place] for place in (0, 1, 3)] == ["s", "b" * 70, "c" * 70]


def test_a_model_with_no_template_gets_one_line(chat, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    edit_json(copy / "tokenizer_config.json", chat_template=None)
    assert "has no chat template" in chat(b"a", "--model", str(copy), status=1).err


def test_on_a_terminal_ctrl_c_stays_and_ctrl_d_leaves(folder):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "infini", "chat", f"--model={folder}", "--max-tokens=1"]
    with (
        open(ours, "r+b", buffering=0) as terminal,
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process,
    ):
        os.close(theirs)

        def wait_for(*texts):
            for text in texts:
                seen = b""
                while not seen.endswith(text):
                    seen += terminal.read(1)

        try:
            wait_for(b"> ")
            terminal.write(b"Hi\n")
            wait_for(b"--max-tokens", b"> ")
            terminal.write(b"half")
            wait_for(b"half")
            while not select.select([terminal], [], [], 0.2)[0]:
                process.send_signal(signal.SIGINT)  # readline can miss one between two keys.
            wait_for(b"Ctrl-D leaves", b"> ")
            terminal.write(b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_draft_changes_no_answer(chat, folder):
    typed, flags = b"a\nb\nc\n", ("--seed=1", "--temperature=1")
    assert chat(typed, *flags, "--draft", str(folder)) == chat(typed, *flags)
