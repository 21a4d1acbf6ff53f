"""Whole programs: the examples, and how a process starts and ends."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from halay._core import structs

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PRELUDE = "import os, signal, sys, time, numpy as np, halay.numpy as hvd\n"
PYTEST = "-m", "pytest", "-x"
THOROUGH = pytest.mark.thorough


def script(launch, ranks, text, **keywords):
    return launch(ranks, "-c", PRELUDE + text, **keywords)


@pytest.mark.parametrize(
    ("ranks", "files"),
    [
        (1, "collectives devices weighted skipping"),
        pytest.param(
            1,
            "broadcasts checkpoints differential distributed fused habits numpy overlap reads "
            "refusals replica_check sampler",
            marks=THOROUGH,
        ),
        (2, "*"),
        (3, "broadcasts collectives devices distributed fused"),
        pytest.param(3, "overlap reads refusals", marks=THOROUGH),
        pytest.param(3, "differential habits replica_check", marks=THOROUGH),
        (3, "checkpoints elastic lamb muon process_group sampler skipping weighted"),
    ],
)
def test_on_ranks(launch, ranks, files):
    paths = [path for name in files.split() for path in sorted(HERE.glob(f"ranks/test_{name}.py"))]
    others = "test_tensorflow", "test_jax"
    check_pytest(launch(ranks, *PYTEST, *(path for path in paths if path.stem not in others)))


def check_pytest(finished):
    assert finished.returncode == 0, finished.stdout + finished.stderr
    # A skip that says "only for" marks a test that does not apply to this job, and is not reported.
    for reason in set(re.findall(r"^SKIPPED (?!.*: only for ).*", finished.stdout, re.MULTILINE)):
        pytest.skip(f"the rest passed, but: {reason}")


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
@pytest.mark.parametrize(
    ("ranks", "cases"),
    [(2, "not thorough"), *(pytest.param(ranks, "", marks=THOROUGH) for ranks in (1, 3))],
)
def test_tensorflow_and_jax_on_ranks(launch, framework, ranks, cases):
    paths = [HERE / f"ranks/test_{name}.py" for name in (framework, "keras")]
    check_pytest(launch(ranks, *PYTEST, "-m", cases, *paths, env={"KERAS_BACKEND": framework}))


@pytest.mark.parametrize(
    ("command", "framework"),
    [
        ("train_torch.py", "torch"),
        ("train_torch.py --fused", "torch"),
        ("train_tensorflow.py", "tensorflow"),
        ("train_jax.py", "jax"),
        ("train_keras.py", "jax"),
        pytest.param("train_keras.py", "tensorflow", marks=THOROUGH),
        pytest.param("train_keras.py", "torch", marks=THOROUGH),
    ],
)
def test_the_examples_learn(launch, command, framework):
    name, *flags = command.split()
    finished = launch(2, ROOT / "examples/python" / name, *flags, env={"KERAS_BACKEND": framework})
    assert finished.returncode == 0, finished.stderr
    assert float(finished.stdout.rpartition("accuracy=")[2]) > 0.9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "latin-1"])
def test_the_fine_tuning_example_reads_only_utf_8(tmp_path, monkeypatch, encoding):
    monkeypatch.syspath_prepend(ROOT / "examples/python")
    pytest.importorskip("transformers")
    from finetune_gpt2 import read_text

    text = "caf\xe9\r\n" if encoding in ("utf-8-sig", "latin-1") else "cafe\r\n"
    (tmp_path / "book").write_bytes(text.encode(encoding))
    if encoding == "utf-8-sig":
        assert read_text(tmp_path / "book") == "caf\xe9\n"
    else:
        with pytest.raises(SystemExit, match="book is not UTF-8"):
            read_text(tmp_path / "book")


def test_the_docs_programs_run(launch):
    names = "README.md", "docs/muon.md", "docs/python.md", "docs/trainers.md"
    pages = "".join((ROOT / name).read_text() for name in names)
    programs = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    setting = "import torch; model = torch.nn.Linear(2, 1); batches = torch.ones(3, 1, 2)\n"
    assert len(programs) >= 2
    finished = launch(2, "-c", setting + "".join(programs))
    assert finished.returncode == 0, finished.stderr


def test_the_programs_of_the_page_on_other_frameworks_run(launch):
    page = (ROOT / "docs/frameworks.md").read_text()
    programs = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    setting = """
import jax, keras, numpy as np, optax, tensorflow as tf
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
optimizer = keras.optimizers.SGD()
inputs = targets = batch = params = np.ones((4, 2), "float32")
def loss(params, batch): return (params * batch).sum()
"""
    assert len(programs) == 3
    finished = launch(2, "-c", setting + "".join(programs), env={"KERAS_BACKEND": "tensorflow"})
    assert finished.returncode == 0, finished.stderr


def test_the_programs_of_the_page_on_pretraining_run(launch):
    page = (ROOT / "docs/pretraining.md").read_text()
    programs = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    setting = """
import torch, halay.torch as hvd
from torch import nn
hvd.init()
model = nn.ModuleDict({"in": nn.Embedding(9, 2), "norm": nn.LayerNorm(2), "head": nn.Linear(2, 9)})
data = held_out = torch.arange(303).reshape(101, 3) % 9
def mean_loss(rows): return nn.Sequential(*model.values())(rows).square().mean()
"""
    assert len(programs) >= 4
    finished = launch(2, "-c", setting + "".join(programs))
    assert finished.returncode == 0, finished.stderr


def test_the_structs_match_the_c_headers(tmp_path):
    checks = [f"sizeof(halay_op) == {structs.OP.size}"]
    checks.append(f"offsetof(halay_op, input) == {structs.OP_TENSORS.start}")
    checks.append(f"offsetof(halay_op, is_speculative) == {structs.OP.size - 8}")
    checks.append(f"offsetof(halay_op, stream) == {structs.OP_STREAM_OFFSET}")
    assert structs._Sized.__subclasses__()
    for struct in structs._Sized.__subclasses__():
        c_type = "halay" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        checks.append(f"sizeof({c_type}) == {struct().size}")
        checks += [
            f"offsetof({c_type}, {field}) == {getattr(struct, field).offset}"
            for field, _ in struct._fields_
        ]
    source = "#include <halay/halay.h>\n" + "".join(f'_Static_assert({c}, "");\n' for c in checks)
    command = ["cc", "-fsyntax-only", f"-I{ROOT}/include", "-x", "c", "-"]
    assert subprocess.run(command, input=source, text=True, check=False).returncode == 0


def test_a_process_alone_is_rank_0_of_1_and_can_start_again(launch):
    text = """
try: hvd.rank()
except ValueError as error: print(error)
for _ in range(2):
    hvd.init(); hvd.init()
    hvd.allreduce_async(np.ones(2))
    print(hvd.rank(), hvd.size(), hvd.allreduce(np.ones(1)), hvd.is_initialized())
    hvd.shutdown()
print(hvd.is_initialized(), "torch" in sys.modules)"""
    finished = script(launch, None, text)
    assert finished.stdout.splitlines() == [
        "Halay has not been initialized; call hvd.init()",
        *["0 1 [1.] True"] * 2,
        "False False",
    ]
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("first", ["", "from mpi4py import MPI"])
def test_an_exception_on_one_rank_ends_the_job_at_once(launch, first):
    started = time.monotonic()
    finished = script(launch, 2, f"{first}\nhvd.init()\n1 / hvd.rank()\ntime.sleep(100)")
    assert finished.returncode == 1
    assert "ZeroDivisionError" in finished.stderr
    assert time.monotonic() - started < 30


def test_a_rank_that_exits_early_is_named(launch):
    finished = script(
        launch, 2, "hvd.init()\nif hvd.rank() == 0: hvd.allreduce(np.ones(1), name='x')"
    )
    assert finished.returncode == 1
    assert re.search("HorovodInternalError: .*'x'.* rank 1.*hvd.join", finished.stderr)


def test_a_rank_that_has_finished_waits_at_exit_for_a_slow_save(launch, tmp_path):
    text = "hvd.init()\nif hvd.rank() == 0: time.sleep(3); np.save('last', np.ones(1))"
    finished = script(launch, 2, text, env={"HALAY_TIMEOUT_SECONDS": "1.5"})
    assert finished.returncode == 0, finished.stderr
    assert (tmp_path / "last.npy").exists()


@pytest.mark.parametrize(
    ("ranks", "ending", "prefix"),
    [
        (None, "", "halay: error"),
        (2, "", "halay"),
        (None, "hvd.shutdown()", "InternalError"),
    ],
)
def test_a_timeline_that_cannot_be_written_fails_the_job_at_its_end(launch, ranks, ending, prefix):
    text = "import atexit; atexit.register(print, 'last handler')\n" + PRELUDE
    text += f"hvd.init(); print(hvd.allreduce(np.ones(1)))\n{ending}"
    finished = launch(ranks, "-c", text, env={"HALAY_TIMELINE": "/dev/full"})
    assert finished.returncode == 1
    assert finished.stdout.count("[1.]") == finished.stdout.count("last handler") == (ranks or 1)
    assert re.search(f"{prefix}: .*cannot write the timeline /dev/full", finished.stderr)


@pytest.mark.parametrize("wait", ["hvd.barrier()", "hvd.join()", "hvd.add_process_set([0])"])
def test_ctrl_c_ends_a_wait_during_which_threads_run(launch, wait):
    text = f"""
import threading
hvd.init()
if hvd.rank() == 1: time.sleep(100)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try: {wait}
except KeyboardInterrupt: sys.exit(7)"""
    started = time.monotonic()
    assert script(launch, 2, text).returncode == 7
    assert time.monotonic() - started < 30


def test_a_programs_own_sigint_handler_cancels_nothing(launch):
    text = """
import threading
hvd.init()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
if hvd.rank() == 1: time.sleep(1.5)
else: threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
hvd.barrier()"""
    finished = script(launch, 2, text)
    assert (finished.returncode, finished.stdout) == (0, "handled\n")


@pytest.mark.parametrize("wait", ["hvd.synchronize(handle)", "hvd.join()"])
def test_an_exit_from_a_handler_that_runs_as_an_output_is_allocated_is_kept(launch, wait):
    """Without threads in MPI, the call that waits is the one that runs the allgather."""
    text = f"""
import ctypes, functools, operator, mpi4py
mpi4py.rc.thread_level = "single"
from mpi4py import MPI
from halay._core import handles
hvd.init()
assert not hvd.mpi_threads_supported()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
handle = hvd.allgather_async(np.ones(1))

def after_a_signal(function):
    # No bytecode runs between the two calls, so the signal is pending in the second.
    send = functools.partial(getattr(ctypes.CDLL(None), "raise"), int(signal.SIGTERM))
    return lambda *arguments: list(map(
        operator.methodcaller("__call__"), [send, functools.partial(function, *arguments)]))[1]

handles._wait = after_a_signal(handles._wait)
handles.c.halay_join = after_a_signal(handles.c.halay_join)
{wait}"""
    finished = script(launch, None, text)
    assert (finished.returncode, finished.stderr) == (7, "")


# This replaces PyTorch's calls into the CUDA driver, to fake a host with 8 GPUs.
EIGHT_GPUS = """
import sys, torch, halay.torch as hvd
from halay._core.library import c
choices = []
def choose(index):
    torch.cuda.init()
    choices.append(index)
def count():
    assert torch.cuda._tls.is_initializing, "the count would fix CUDA_VISIBLE_DEVICES"
    return 8
c.halay_has_cuda = lambda: True
torch._C._cuda_init = torch._C._cuda_getDeviceCount = torch.cuda._cudart = lambda: None
torch._C._cuda_setDevice, torch.cuda.device_count = choose, count
torch.cuda._queued_calls.clear()
"""


@pytest.mark.parametrize(
    ("program", "choices"),
    [
        ("hvd.init(); assert not torch.cuda.is_initialized(); torch.cuda.init()", ["[0]", "[1]"]),
        ("hvd.init(); torch.cuda.set_device(5)", ["[5]"] * 2),
        ("torch.cuda.set_device(5); hvd.init()", ["[5]"] * 2),
    ],
)
def test_pytorch_starts_on_the_local_ranks_gpu_unless_the_program_chooses(launch, program, choices):
    finished = launch(2, "-c", f"{EIGHT_GPUS}{program}\nsys.stdout.write(f'{{choices}}\\n')")
    assert sorted(finished.stdout.splitlines()) == choices, finished.stderr


def test_cuda_tensors_with_no_usable_gpu_warn_once_with_the_cause(launch):
    text = """
import types, torch, halay.torch as hvd
from halay._core import world
from halay.torch._devices import stays_on_gpu
hvd.init()
tensor = types.SimpleNamespace(device=torch.device("cuda:0"))
context = world.current_context()
print([stays_on_gpu(tensor, context) for _ in range(2)], hvd.allreduce(torch.ones(())))"""
    finished = launch(None, "-Walways", "-c", text, env={"CUDA_VISIBLE_DEVICES": ""})
    assert finished.stdout == "[False, False] tensor(1.)\n"
    (cause,) = re.findall(
        "Warning: Halay copies CUDA tensors through the host.*: (.*)", finished.stderr
    )
    assert re.search("CUDA|driver|GPU", cause)


@pytest.mark.parametrize(("variable", "option"), [("", "b'on'"), ("off", "None")])
def test_an_abort_ends_the_process_unless_the_variable_is_set(launch, variable, option):
    text = """
from halay._core.library import c
def show(options, context, init=c.halay_init):
    print(options._obj.exit_on_abort)
    return init(options, context)
c.halay_init = show
hvd.init()"""
    finished = script(launch, None, text, env={"HALAY_EXIT_ON_ABORT": variable})
    assert (finished.returncode, finished.stdout) == (0, f"{option}\n")


@pytest.mark.parametrize(
    ("start", "results"),
    [
        ("half = MPI.COMM_WORLD.Split(own % 2); hvd.init(half)", "0 2,1 1,2 2"),
        ("hvd.init([2, 0] if own != 1 else [1])", "0 2,1 1,2 2"),
        (
            "group = hvd.ProcessSet(MPI.COMM_WORLD.Split(own // 2))\n"
            "hvd.init(MPI.COMM_WORLD, [group])",
            "0 1,1 1,2 2",
        ),
        ("group = hvd.ProcessSet([1, 2]); hvd.init(process_sets=[group])", "1 3,2 3"),
    ],
)
def test_init_takes_communicators_ranks_and_process_sets(launch, start, results):
    text = f"""
from mpi4py import MPI
own, group = MPI.COMM_WORLD.rank, hvd.global_process_set
{start}
if group.included(): print(own, hvd.allreduce(np.array(own), op=hvd.Sum, process_set=group))
assert MPI.COMM_WORLD.allreduce(1) == 3"""
    finished = script(launch, 3, text)
    assert finished.returncode == 0, finished.stderr
    assert ",".join(sorted(finished.stdout.splitlines())) == results


def test_ctrl_c_as_a_submit_returns_keeps_the_tensor_alive(launch):
    text = """
import weakref
from halay._core import handles
hvd.init()
def interrupted(*arguments, submit=handles._submit):
    submit(*arguments)
    raise KeyboardInterrupt
handles._submit, array = interrupted, np.ones(9)
alive = weakref.ref(array)
try: hvd.allreduce_async_(array)
except KeyboardInterrupt: del array
print(alive() is not None)"""
    assert script(launch, None, text).stdout == "True\n"


def test_a_shutdown_in_the_middle_of_a_call_fails_that_call(launch):
    text = """
class Slow:
    def __array__(self, *_, **__):
        hvd.shutdown()
        return np.ones(1)
hvd.init()
hvd.allreduce(Slow())"""
    assert "has not been initialized" in script(launch, None, text).stderr


@pytest.mark.parametrize("ranks", [1, pytest.param(4, marks=THOROUGH)])
def test_fused_state_resumes_on_another_rank_count(launch, ranks):
    text = """
import torch, halay.torch as hvd
hvd.init()
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(9000))
optimizer = hvd.optim.AdamW([weight], lr=0.1)
if os.path.exists("saved"):
    weight.data, state = torch.load("saved")
    optimizer.load_state_dict(state)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()
state = optimizer.state_dict()
hvd.shutdown()
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "0":
    torch.save((weight.data, state), "saved")
    print(weight.double().abs().sum().item())"""
    launch(2, "-c", PRELUDE + text, 2)
    resumed = launch(ranks, "-c", PRELUDE + text, 2).stdout
    unbroken = launch(1, "-c", PRELUDE + text.replace('"saved"', '"other"'), 4).stdout
    assert float(resumed) == float(unbroken)


def test_the_timeline_names_operations(launch, tmp_path):
    text = "hvd.init(); hvd.start_timeline('t.json'); "
    text += "hvd.allreduce(1., name='a\"b'); hvd.stop_timeline()"
    assert script(launch, 2, text).returncode == 0
    assert 'a"b' in {event["name"] for event in json.loads((tmp_path / "t.json").read_text())}


def test_a_keras_back_end_that_cannot_train_is_refused(launch):
    finished = launch(None, "-c", "import halay.keras", env={"KERAS_BACKEND": "numpy"})
    assert "needs KERAS_BACKEND=tensorflow, jax or torch, not numpy" in finished.stderr


def test_a_missing_mpi_at_install_gives_the_command(tmp_path):
    flags = ["-DHALAY_CUDA=OFF", "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON"]
    command = ["cmake", "-S", ROOT, "-B", tmp_path, *flags]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "sudo apt-get install libopenmpi-dev openmpi-bin\n" in finished.stderr
