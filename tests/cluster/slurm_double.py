"""Slurm's commands for virtual hosts: slurm_double.py JOB_FILE srun|scontrol ARGUMENT...

srun follows the rules by which Slurm 22.05, the strictest release, gives GPUs to a step of one
task. A step sees only its own GPUs, as under cgroups. JOB_FILE is a JSON object:

    nodes      each node's generic resources (GRES), as scontrol lists them
    request    what the job asked for: any of gpus, gpus-per-node, gpus-per-task and gres
"""

import json
import os
import re
import shlex
import sys
from pathlib import Path

from remote_shell import run

JOB_ID = "70"
GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gres")
REFUSAL = "srun: error: Unable to create step: Invalid generic resource (gres) specification"


def count_gpus(gres: str) -> int:
    return sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)", gres)))


def gres_of(request: dict[str, str], option: str) -> str:
    """Returns an option's value in the format of --gres, which counts for each node."""
    gres = [f"gpu:{request[option]}"] if option in request else []
    if option == "gpus-per-node" and "gres" in request:
        gres.append(request["gres"])
    return ",".join(gres)


def gpus_of_step(step: dict[str, str], job: dict[str, str], held: int, of_one_type: int) -> int:
    """A step that names no GRES inherits the job's request. No step may exceed that request."""
    if not step.keys() & GPU_OPTIONS:
        step = job
    options = ("gpus-per-node", "gpus-per-task", "gpus")  # the first that is given decides
    counts = [count_gpus(gres_of(step, option)) for option in options]
    limits = [count_gpus(gres_of(job, option)) or held for option in options]
    if "gpus-per-task" in job:  # which also fixes the job's total
        limits[2] = int(job["gpus-per-task"]) * int(os.environ["SLURM_NTASKS"])
    if not job:  # --exclusive alone counts as a request for each type's GPUs on each node
        limits[0] = of_one_type
    if any(count > min(limit, held) for count, limit in zip(counts, limits, strict=True)):
        sys.exit(REFUSAL)
    return next(filter(None, counts), 0)


def srun(nodes: dict[str, str], request: dict[str, str], arguments: list[str]) -> int:
    variables = {name: "SLURM_" + name.upper().replace("-", "_") for name in GPU_OPTIONS}
    step = {name: os.environ[key] for name, key in variables.items() if key in os.environ}
    while arguments[0].startswith("--"):
        name, _, value = arguments.pop(0)[2:].partition("=")
        step[name] = value
    excluded = {f"host{number}" for number in re.findall(r"\d+", step.get("exclude", ""))}
    if step["nodelist"] in excluded:
        sys.exit("srun: error: Requested node is also in the excluded list.")
    # The controller tests the step against every node that is not excluded, despite --nodelist.
    fewest = min(count_gpus(nodes[name]) for name in nodes.keys() - excluded)
    first_type = nodes[step["nodelist"]].partition("(")[0]
    gpus = gpus_of_step(step, request, fewest, count_gpus(first_type))
    if os.environ.get("SLURM_GPU_BIND", "").startswith("single:"):
        gpus = min(gpus, 1)
    environment = os.environ | {
        "SLURMD_NODENAME": step["nodelist"],
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "SLURM_DOUBLE_GRES": (step if step.keys() & GPU_OPTIONS else request).get("gres", ""),
    }
    settings = [f"{name}={value}" for name, value in environment.items()]
    return run(step["nodelist"], shlex.join(["exec", "env", *settings, *arguments]))


def scontrol(nodes: dict[str, str], request: dict[str, str], arguments: list[str]) -> int:
    if arguments != ["--details", "show", "job", JOB_ID]:
        sys.exit("slurm_load_jobs error: Invalid job id specified")
    # The last task of an array has the array's own number, so its siblings are listed too.
    sibling = "   Nodes=host[0-2] CPU_IDs=0 Mem=10 GRES=gpu:1(IDX:7)\n   TresPerNode=gres:fpga:1\n"
    print(f"JobId={JOB_ID}1 ArrayJobId={JOB_ID} ArrayTaskId=0 JobName=a\n{sibling}")
    print(f"JobId={JOB_ID} ArrayJobId={JOB_ID} ArrayTaskId=2 JobName=a\n   NumNodes={len(nodes)}")
    for gres in dict.fromkeys(nodes.values()):
        numbers = ",".join(name.removeprefix("host") for name in nodes if nodes[name] == gres)
        print(f"     Nodes=host[{numbers}] CPU_IDs=0-1,8 Mem=30 GRES={gres}")
    for field, option in (("Job", "gpus"), ("Node", "gpus-per-node"), ("Task", "gpus-per-task")):
        if gres := gres_of(request, option):
            print(f"   TresPer{field}=" + ",".join(f"gres:{one}" for one in gres.split(",")))
    print(f"\nJobId={JOB_ID}2 ArrayJobId={JOB_ID} ArrayTaskId=1 JobName=a\n{sibling}")
    return 0


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    program = {"srun": srun, "scontrol": scontrol}[sys.argv[2]]
    sys.exit(program(job["nodes"], job["request"], sys.argv[3:]))
