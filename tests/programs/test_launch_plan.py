"""What halayrun makes of its flags, hosts and topology, as --dry-run shows it."""

import re
import shlex

import pytest
from conftest import ROOT


def halayrun(build, *arguments, env=None):
    return build.execute([build.folder / "bin/halayrun", *map(str, arguments)], env)


def dry_run(build, *flags, env=None):
    finished = halayrun(build, "--dry-run", *flags, "program", env=env)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def ranks_environment(build, *flags):
    return set(halayrun(build, "-np", 1, "--no-tag-output", *flags, "env").stdout.splitlines())


def ranks_by_host(text):
    return {name: int(count) for name, count in re.findall(r"^host (\S+): (\d+)", text, re.M)}


def argv_after(title, text):
    return shlex.split(re.search(rf"^ *{title}: (.*)", text, re.M)[1])


def error_line(build, *arguments, env=None):
    finished = halayrun(build, "--dry-run", *arguments, env=env)
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb.lab slots=1\n",
        b"a:2\nb.lab:1",
        b"a\na\nb.lab\n",
        b"a slots=1\nb.lab slots=1 max_slots=4\na slots=1\nresting slots=0\n",
        b"a:2 binding=user:0,1\nb.lab:1:ifhn=b-ib user=me\n",
        b"# rack 1\n\n  a\tSlots = 2  # new\nme@b.lab max-slots=1\n",
        b'"a","2"\nb.lab;1\n',
        b"\xef\xbb\xbfa\xc2\xa0slots=2\r\nb.lab : 1\r\n",
    ],
)
def test_every_hostfile_format_gives_the_same_hosts(build, content):
    (build.work / "my hosts").write_bytes(content)
    assert ranks_by_host(dry_run(build, "--hostfile", "my hosts")) == {"a": 2, "b.lab": 1}


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_hostfile_in_another_encoding_is_an_error_that_says_so(build, encoding):
    (build.work / "hosts").write_text("a slots=2 # café\n", encoding=encoding)
    error = error_line(build, "--hostfile", "hosts", "program")
    assert "hosts is not a text file, or its encoding is not UTF-8" in error


def test_the_example_hostfile_reads(build):
    text = dry_run(build, "--hostfile", ROOT / "launch/hostfile.example")
    assert ranks_by_host(text) == {"node-a": 8, "node-b": 8, "node-c": 4}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b slots=two", "the slots are 'two'"),
        ("b:-1", "the slots are '-1'"),
        ("b:", "the slots are ''"),
        ("b slots=99999999999999999999", "a whole number up to"),
        ("b:2 slots=2", "given twice"),
        ("b slots=3 max_slots=2", "more than max_slots"),
        ("b gpus=2", "'gpus' is not known"),
        ("b c", "cannot make sense of 'c'"),
        ("fe80::1", "IPv6"),
        ("$(date)", "not a host name"),
        ("-v slots=1", "not a host name"),
    ],
)
def test_a_bad_line_is_reported_by_number(build, line, cause):
    (build.work / "hosts").write_text(f"a slots=1\n\n{line}\n")
    error = error_line(build, "--hostfile", "hosts", "program")
    assert error.startswith("halayrun: hosts, line 3: ")
    assert cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "no program"),
        ("-np 0 x", "whole number from 1 up"),
        ("-np 99999999999 x", "at most"),
        ("-np", "-np needs a value"),
        ("--stall 1 x", "--stall could be --stall-check-warning-time-seconds or --stall-check-sh"),
        ("--glue x", "cannot make sense of --glue"),
        ("-np 5 -H a:2,b:2 x", "-np is 5, but the hosts have 4 slot(s)"),
        ("-H a:x x", "-H: the slots are 'x'"),
        ("-H localhost:1,127.0.0.1:1 x", "the same host"),
        ("-H a --hostfile b x", "not both"),
        ("--hostfile absent x", "cannot open absent"),
        ("--hostfile /dev/null x", "names no host"),
        ("-np 2 --min-np 3 x", "more than -np 2"),
        ("-p 70000 x", "at most 65535"),
        ("-i absent x", "cannot read absent"),
        ("--log-level loud x", "must be trace"),
        ("-x 1=2 x", "NAME or NAME=VALUE"),
        ("--mpi-args 'a x", "never closed"),
        ("--mpi-args '' x", "cannot have an empty argument"),
        ("--mpirun true x", "is not the mpirun of"),
        ("--doctor x", "runs no program"),
    ],
)
def test_a_bad_command_line_is_refused_in_one_line(build, arguments, cause):
    assert cause in error_line(build, *arguments.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-H a:4,b:4", [4, 4]),
        ("-np 5 -H a:4,b:4,c:4", [4, 1, 0]),
        ("-np 5 -H a,b", [3, 2]),
        ("--num-proc=6 --hosts=a,b:4", [2, 4]),
        ("-np 7", [7]),
    ],
)
def test_ranks_fill_stated_slots_and_share_the_other_hosts(build, flags, expected):
    assert list(ranks_by_host(dry_run(build, *flags.split())).values()) == expected


def test_horovods_flags_become_settings_and_arguments(build):
    flags = """--timeline-filename t.json --fusion-threshold-mb 32 --log-level DEBUG
        --stall-check-warning-time-seconds 5 --stall-check-shutdown-time-seconds 9
        --network-interface lo --network-interfaces ib0,ib1 --cycle-time-ms 2 --mpi"""
    text = dry_run(build, *flags.split(), "--mpi-args=--bind-to core -x 'A=b c'")
    expected = {
        "HALAY_TIMELINE=t.json",
        f"HALAY_FUSION_BYTES={32 << 20}",
        "HALAY_LOG_LEVEL=DEBUG",
        "HALAY_STALL_WARNING_SECONDS=5",
        "HALAY_TIMEOUT_SECONDS=9",
        "NCCL_SOCKET_IFNAME==lo,ib0,ib1",
    }
    assert set(argv_after("variables", text)) == {entry.partition("=")[0] for entry in expected}
    assert expected < ranks_environment(build, *flags.split())
    command = argv_after("mpirun", text)
    assert command[-8:-4] == ["--bind-to", "core", "-x", "A=b c"]
    assert command.count("--bind-to") == 1
    assert "CPUs" not in text
    flags = ["--fusion-threshold-mb", 0, "--stall-check-shutdown-time-seconds", 0]
    assert {"HALAY_FUSION_BYTES=1", "HALAY_TIMEOUT_SECONDS=0"} < ranks_environment(build, *flags)


def test_a_plan_shows_no_variables_value(build):
    text = dry_run(build, "-x", "TOKEN", "-x", "KEY=hidden", env={"TOKEN": "hidden"})
    assert argv_after("variables", text) == ["TOKEN", "KEY"]
    assert "hidden" not in text


@pytest.mark.parametrize(
    "flags",
    [
        "-np2",
        "-np=2",
        "--num-pr 2",
        "--num-p=2 -Hlocalhost:4",
        "-n2 --no-mpi-threads-disable",
        "-np 2 --log-with-timestamp",
        "-np 2 --no-log-hide --fusion 8 --cycle 2 --network lo -p22 -prefix",
    ],
)
def test_flags_are_spelt_as_freely_as_for_horovodrun(build, flags):
    assert ranks_by_host(dry_run(build, *flags.split())) == {"localhost": 2}


# Every flag of horovodrun 0.28 but --help, --version and --check-build. "=" marks a value.
HOROVODRUNS_FLAGS = """-np=1 --num-proc=1 --disable-cache --start-timeout=9 --network-interfaces=lo
    --network-interface=lo --output-filename=logs --verbose --config-file=a -p=22 --ssh-port=22
    -i=/dev/null --ssh-identity-file=/dev/null --fusion-threshold-mb=1 --cycle-time-ms=1
    --cache-capacity=1 --hierarchical-allreduce --no-hierarchical-allreduce --hierarchical-allgather
    --no-hierarchical-allgather --torus-allreduce --no-torus-allreduce --autotune --no-autotune
    --autotune-log-file=a --autotune-warmup-samples=1 --autotune-steps-per-sample=1
    --autotune-bayes-opt-max-samples=1 --autotune-gaussian-process-noise=1 --min-np=1
    --min-num-proc=1 --max-np=1 --max-num-proc=1 --slots-per-host=1 --elastic-timeout=1
    --reset-limit=1 --blacklist-cooldown-range=1=2 --timeline-filename=a --timeline-mark-cycles
    --no-timeline-mark-cycles --no-stall-check --stall-check --stall-check-warning-time-seconds=1
    --stall-check-shutdown-time-seconds=1 --mpi-threads-disable --no-mpi-threads-disable
    --mpi-args=-q --tcp --binding-args=a --num-nccl-streams=1 --thread-affinity=1
    --gloo-timeout-seconds=1 --log-level=INFO --log-with-timestamp --log-without-timestamp
    -prefix-timestamp --prefix-output-with-timestamp --log-hide-timestamp --no-log-hide-timestamp
    -H=localhost:1 --hosts=localhost:1 -hostfile=hosts --hostfile=hosts
    --host-discovery-script=hostname --gloo --mpi --jsrun"""


@pytest.mark.slow
def test_each_of_horovodruns_flags_is_taken_or_refused_with_advice(build):
    (build.work / "hosts").write_text("localhost slots=1\n")
    for flag in HOROVODRUNS_FLAGS.split():
        finished = halayrun(build, "--dry-run", *flag.split("="), "program")
        is_refused = re.match(r"halayrun: Halay has no \S+: .*(give|use|start) ", finished.stderr)
        assert is_refused or argv_after("program", finished.stdout) == ["program"], flag


def site_files(build, text):
    (build.work / ".openmpi").mkdir()
    (build.work / ".openmpi/mca-params.conf").write_text(text)
    return {"HOME": str(build.work)}


@pytest.mark.parametrize("source", ["environment", "arguments", "file"])
def test_the_sites_remote_shell_replaces_ssh(build, source):
    settings = {"plm_rsh_agent": "/etc/mpi/exec.sh : rsh", "plm_rsh_args": "-o Attempts=10"}
    flags, env = [], {}
    if source == "environment":
        env = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    elif source == "arguments":
        flags = [f"--mpi-args=-mca {name} '{value}'" for name, value in settings.items()]
    else:
        env = site_files(build, "".join(f"{name} = {value}\n" for name, value in settings.items()))
    text = dry_run(build, "-H", "far:1", *flags, env=env)
    assert argv_after("reached by", text)[:4] == ["/etc/mpi/exec.sh", "-o", "Attempts=10", "far"]
    assert "exec.sh" not in shlex.join(argv_after("mpirun", text))


def test_mpi_args_add_up_and_are_split_but_not_expanded(build):
    (build.work / "file").touch()
    flags = ["--mpi-args", "* ~ 'a  b'", "--mpi-args=", "--mpi-args", " c;d (e) "]
    command = argv_after("mpirun", dry_run(build, *flags))
    assert command[-9:-4] == ["*", "~", "a  b", "c;d", "(e)"]


def test_a_slurm_allocation_needs_no_host_list(build):
    job = {"SLURM_JOB_NODELIST": "g[09-10,7],r[1-2]n[3]-ib", "SLURM_TASKS_PER_NODE": "4(x3),2,1"}
    names = ["g09", "g10", "g7", "r1n3-ib", "r2n3-ib"]
    text = dry_run(build, env=job | {"SLURM_NTASKS": "15"})
    assert ranks_by_host(text) == dict(zip(names, [4, 4, 4, 2, 1], strict=True))
    assert {"srun", "--nodelist=g09"} < set(argv_after("reached by", text))
    assert ranks_by_host(dry_run(build, "-np", 10, env=job)) == dict.fromkeys(names, 2)
    assert ranks_by_host(dry_run(build, env=job | two_sockets(build))) == dict.fromkeys(names, 2)
    assert "does not fit" in error_line(
        build, "x", env=job | {"SLURM_NTASKS": "2", "SLURM_TASKS_PER_NODE": "2"}
    )


@pytest.mark.parametrize("nodes", ["g[1-", "g[3-1]", "g[a]", "g[0-999999]", "g]1["])
def test_a_bad_slurm_list_is_named(build, nodes):
    assert f"SLURM_JOB_NODELIST is '{nodes}'" in error_line(
        build, "x", env={"SLURM_JOB_NODELIST": nodes}
    )


def two_sockets(build, gpu_buses=""):
    """Socket n has CPUs 4n to 4n + 3, and PCI bus n + 1."""

    def part(kind, index, cpus, nodes, inside=""):
        sets = f'cpuset="{cpus:#x}" complete_cpuset="{cpus:#x}" nodeset="{nodes:#x}"'
        head = f'type="{kind}" os_index="{index}" {sets} complete_nodeset="{nodes:#x}"'
        return f"<object {head}>{inside}</object>"

    def socket(n):
        cpus, node = 0xF << 4 * n, 1 << n
        cores = "".join(part("PU", cpu, 1 << cpu, node) for cpu in range(4 * n, 4 * n + 4))
        card = f'pci_busid="0000:0{n + 1}:00.0" pci_type="0302 [10de:2330] [10de:16c1] a1"'
        inside = f'{part("NUMANode", n, cpus, node)}{cores}<object type="PCIDev" {card}/>'
        return part("Package", n, cpus, node, inside)

    machine = part("Machine", 0, 0xFF, 3, socket(0) + socket(1))
    (build.work / "machine.xml").write_text(f'<topology version="2.0">{machine}</topology>')
    return {
        "HWLOC_XMLFILE": "machine.xml",
        "LD_LIBRARY_PATH": str(build.folder / "tests/driver"),
        "DOUBLE_GPU_BUSES": gpu_buses,
        "CUDA_VISIBLE_DEVICES": "0,1,2",
    }


@pytest.mark.parametrize(
    ("gpu_buses", "flags", "shares"),
    [
        ("", [], ["0-3", "4-7"]),
        ("", ["-np", 1], ["0-7"]),
        ("", ["-np", 4], ["0-1", "2-3", "4-5", "6-7"]),
        ("", ["-np", 9], ["0-7"] * 9),
        ("21", [], ["4-7", "0-3"]),
        ("212", [], ["4-5", "0-3", "6-7"]),
        ("2", ["-np", 2], ["4-5", "6-7"]),
        ("9", [], ["0-7"]),
    ],
)
def test_each_rank_gets_its_share_of_the_cores_near_its_gpu(build, gpu_buses, flags, shares):
    text = dry_run(build, *flags, env=two_sockets(build, gpu_buses))
    assert re.findall(r"CPUs ([\d-]+)", text) == shares


def test_help_version_and_check_build(build):
    assert "--max-restarts K" in halayrun(build, "--help").stdout
    assert halayrun(build, "-v").stdout == build.run("halay-train", "--version").stdout
    finished = halayrun(build, "--check-build")
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"MPI: (Open MPI|MPICH).*\nmpirun: /.*CPU kernels: \w", finished.stdout, re.S)
