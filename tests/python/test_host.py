"""The default threads and KV cache follow a container's limits, and programs share threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from fata_cli import TIMEOUT_S, TINY_LLAMA, random_model

MB = 1 << 20
SHAPE = TINY_LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 4, "head_dim": 256}
TOKEN_BYTES = 2 * 4 * 256 * 2
CONTEXT = SHAPE["max_position_embeddings"]
PATHS = {"PYTHONPATH": str(Path(__file__).parents[2] / "python")}

V2 = {
    "proc/self/cgroup": "0::/pods/a b/app\n",
    "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/a rw\n"
    "2 1 0:2 / /sys/my\\040groups rw shared:9 - cgroup2 cgroup2 rw\n",
}
# As in Docker without a namespace: only the container's own group is mounted.
V1 = {
    "proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/1/in\n3:memory:/docker/1\n0::/\n",
    "proc/self/mountinfo": "2 1 0:2 /docker/1 /sys/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
    "3 1 0:3 /docker/1 /sys/memory ro - cgroup cgroup rw,memory\n"
    "4 1 0:3 /docker/12 /sys/other ro - cgroup cgroup rw,memory\n"
    "5 1 0:4 / /sys/unified rw - cgroup2 cgroup2 rw\n",
}
POD = "sys/my groups/pods/a b"
TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"

# The files, and then the threads and the megabytes that they allow of 6 processors.
MACHINES = {
    "no groups": ({}, 6, None),
    "v2 without limits": (
        V2 | {f"{POD}/app/cpu.max": "max 100000\n", f"{POD}/app/memory.max": "max\n"},
        6,
        None,
    ),
    "v2": (
        V2 | {f"{POD}/app/cpu.max": "250000 100000\n", f"{POD}/app/memory.high": f"{300 * MB}\n"},
        3,
        300,
    ),
    "v2 under a smaller parent": (
        V2
        | {f"{POD}/app/cpu.max": "400000 100000\n", "sys/my groups/cpu.max": "5000 50000\n"}
        | {f"{POD}/app/memory.max": f"{900 * MB}\n", f"{POD}/memory.max": f"{200 * MB}\n"},
        1,
        200,
    ),
    "v1": (
        V1
        | {"sys/cpu/cpu.cfs_quota_us": "200000\n", "sys/cpu/cpu.cfs_period_us": "100000\n"}
        | {"sys/cpu/in/cpu.cfs_quota_us": "-1\n", "sys/cpu/in/cpu.cfs_period_us": "100000\n"}
        | {"sys/memory/memory.limit_in_bytes": f"{400 * MB}\n"}
        | {"sys/other/memory.limit_in_bytes": "4096\n"},
        2,
        400,
    ),
    "v1 without limits": (
        V1 | {"sys/memory/memory.limit_in_bytes": "9223372036854771712\n"},
        6,
        None,
    ),
    "less than the least pool": (V2 | {f"{POD}/memory.max": f"{20 * MB}\n"}, 6, 20),
    "threads of one core": (
        {TOPOLOGY.format(i): f"{i % 4},{i % 4 + 4}\n" for i in range(8)},
        4,
        None,
    ),
    "odd files": (dict.fromkeys(V2, "x\n\n: - \n1 2 3 4 5 6 - "), 6, None),
}


@pytest.fixture
def open_on(build_dir, emulate, tmp_path):
    def run(files, device, refusal=None, **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        script = f"""if True:
            import json, fata
            with fata.LLM({random_model(tmp_path, SHAPE)!r}, device={device!r}) as llm:
                print(json.dumps([llm.device, llm.context]))
        """
        settings |= PATHS | {
            "FATA_BUILD": str(build_dir),
            "LD_PRELOAD": str(build_dir / "libfake_machine.so"),
            "FATA_FAKE_ROOT": str(tmp_path),
            "FATA_FAKE_CPUS": "6",
        }
        result = emulate(sys.executable, "-c", script, **settings)
        if refusal:
            return refusal in result.stderr
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize("name", MACHINES)
def test_limits_set_the_defaults(open_on, name):
    files, threads, megabytes = MACHINES[name]
    device, context = open_on(files, "cpu")
    assert device.startswith(f"CPU, {threads} thread")
    if megabytes is None:
        assert context == CONTEXT
    else:
        share = 1 / 4 if context > 4096 else 1 / 2
        # Each of 16 requests may leave a page nearly empty.
        kv_bytes = (context + 16 * 64) * TOKEN_BYTES
        assert 0.85 * share < kv_bytes / (megabytes * MB) <= share


def test_weights_past_the_limit_are_refused(open_on):
    files = V2 | {f"{POD}/memory.max": "100000\n"}
    assert open_on(files, "cpu", refusal="NoMemoryError: the model needs")


def test_unified_memory_is_sized_as_the_hosts(open_on):
    files = MACHINES["v2"][0]
    gpu = {"FATA_EMULATOR_SMS": "1", "FATA_EMULATOR_MEMORY_MB": "2048"}
    on_cpu = open_on(files, "cpu")[1]
    assert open_on(files, "cuda", FATA_EMULATOR_INTEGRATED="1", **gpu)[1] == on_cpu
    assert open_on(files, "cuda", **gpu)[1] > on_cpu


SHARING = """
import os, signal, sys, threading
import fata

def count_threads():
    return len(os.listdir("/proc/self/task"))

def open_model():
    return fata.LLM(sys.argv[1], device="cpu", threads=size, kv_tokens=64)

def reply(llm):
    return llm.generate("a prompt of some length", max_tokens=12).tokens

alone = count_threads()
size = len(os.sched_getaffinity(0)) + 1
models = [open_model() for _ in range(4)]
expected = reply(models[0])
replies = []
callers = [threading.Thread(target=lambda m=m: replies.append(reply(m))) for m in models[1:]]
for caller in callers:
    caller.start()
# The others are likely in the middle of a step.
child = os.fork()
if not child:
    signal.alarm(60)
    with open_model() as model:
        same = reply(model) == expected
    os._exit(not same)
for caller in callers:
    caller.join()
assert os.waitpid(child, 0)[1] == 0
assert replies == [expected] * 3

def settles_at(count):
    return any(count_threads() == count or threading.Event().wait(0.01) for _ in range(1000))

assert settles_at(alone + size - 1)
for model in models[1:]:
    model.close()
assert reply(models[0]) == expected
models[0].close()
assert settles_at(alone)
"""


def test_models_share_threads_among_callers_and_after_a_fork(tmp_path):
    command = [sys.executable, "-c", SHARING, random_model(tmp_path, TINY_LLAMA)]
    subprocess.run(command, env=os.environ | PATHS, timeout=TIMEOUT_S, check=True)
