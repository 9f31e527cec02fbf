"""Runs the fata program as a user would."""

import fcntl
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import termios

import pytest

TIMEOUT_S = 120

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 32768,
}


def random_model(folder, config):
    """The name of a model of this shape, with random weights."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return f"random:{folder / 'config.json'}"


def comma_locale(folder):
    """The variables that select a locale with a decimal comma, which is made in the folder."""
    (folder / "source").write_text(
        'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    )
    if shutil.which("localedef"):
        command = ["localedef", "-c", "-i", folder / "source", folder / "comma"]
        subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=False)
    if not (folder / "comma" / "LC_NUMERIC").exists():
        pytest.skip("cannot make a locale")
    return {"LOCPATH": str(folder), "LC_ALL": "comma"}


class Fata:
    def __init__(self, build_dir, launcher=()):
        self.program = build_dir / "fata"
        self.launcher = launcher

    def command(self, *words):
        return [str(word) for word in (*self.launcher, self.program, *words)]

    def __call__(self, *words, status=0, input=b"", env=None, stdout=subprocess.PIPE):
        """The result has stdout as bytes, and stderr as text."""
        result = subprocess.run(
            self.command(*words),
            input=input,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env=os.environ | (env or {}),
            timeout=TIMEOUT_S,
        )
        result.stderr = result.stderr.decode(errors="replace")
        assert result.returncode == status, result.stderr
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, **options).stdout)


def take_terminal():
    """Lets a typed Ctrl-C reach this process."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Terminal:
    """A program whose stdin and stderr are a terminal, and its stdout too if that is None."""

    def __init__(self, command, stdout=subprocess.PIPE, env=None):
        self.fd, theirs = pty.openpty()
        self.process = subprocess.Popen(
            command,
            stdin=theirs,
            stdout=stdout or theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm"} | (env or {}),
            start_new_session=True,
            preexec_fn=take_terminal,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self.fd)

    def type(self, text):
        os.write(self.fd, text.encode())

    def read_until(self, ending=None):
        """Without an ending, reads until the program exits."""
        seen = b""
        while not (ending and seen.endswith(ending.encode())):
            assert select.select([self.fd], [], [], TIMEOUT_S)[0], seen
            try:
                seen += os.read(self.fd, 1)
            except OSError:
                assert not ending, seen
                break
        return seen.decode(errors="replace")
