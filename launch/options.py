"""From `submit`'s options and `--sbatch` flags to one request, which asks once for GPUs, CPUs and memory."""

import re
from collections.abc import Mapping, Sequence

from distgan.core.errors import UserError

Options = dict[str, str | None]  # by long name, without the dashes; None for a flag

CPUS_PER_GPU = 6
CPUS_WITHOUT_GPU = 2

# SLURM takes one option of each group.
GPUS = ("gpus-per-node", "gres", "gpus-per-task", "gpus")
CPUS = ("cpus-per-task", "cpus-per-gpu")
MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
REQUEUE = ("requeue", "no-requeue")

_GPU_GRES = re.compile(r"(?:gres[/:])?gpu(?:[:=](.*))?")
_SHORT = dict(
    pair.split(":")
    for pair in (  # noqa: SIM905
        "A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error "
        "F:nodefile G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes "
        "n:ntasks O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time V:version "
        "v:verbose W:wait w:nodelist x:exclude"
    ).split()
)
_ONE_TASK = "Each node runs one task, which starts a rank for each GPU. Use --nodes and --gpus-per-node."
_REFUSED = {
    **dict.fromkeys(("ntasks", "tasks", "tasks-per-node", "multi-prog"), _ONE_TASK),
    **{f"ntasks-per-{unit}": _ONE_TASK for unit in ("node", "gpu", "socket", "core", "tres")},
    **dict.fromkeys(("gpus-per-socket", "tres-per-task"), "Use --gpus-per-node and --cpus."),
    **dict.fromkeys(("help", "usage", "version", "test-only"), "It queues no job. Use --dry-run."),
    "nodes": "Use --nodes.",
    "mincpus": "Use --cpus.",
    "time": "Use --time.",
    "signal": "Use --warning.",
    "array": "Use --sweep.",
    "chdir": "The job runs in the folder that you submit from.",
    "wrap": "Use --setup or --prefix.",
}
_IN_A_STEP = "The batch script needs SLURM's commands, so it runs on the host. Give it to --srun."
_REFUSED_BY_SBATCH = {
    **_REFUSED,
    **dict.fromkeys(("container", "container-image", "container-name"), _IN_A_STEP),
    **dict.fromkeys(("quiet", "wait"), "`submit` needs the job's id at once. Leave it out."),
}
_REFUSED_BY_SRUN = {
    **_REFUSED,
    **dict.fromkeys((*GPUS, *CPUS, *MEMORY), "The step takes all that the job has. Give it to --sbatch."),
    **dict.fromkeys(("export", "kill-on-bad-exit"), "The script sets it. Export variables with --setup."),
}
_READ_HERE = (*GPUS, *CPUS, *MEMORY, *REQUEUE, "account", "clusters", "job-name", "nodelist", "partition", "qos")


def sbatch_options(
    nodes: int, gpus_per_node: int | None, named: Mapping[str, object], flags: Sequence[str]
) -> tuple[Options, int]:
    """The job's options, and its GPUs on each node. `named` has those that `submit` knows by name."""
    options: Options = {}
    given = [(name, str(value)) for name, value in named.items() if value is not None]
    for name, value in (*given, *(_parse(flag, "--sbatch", _SHORT, _REFUSED_BY_SBATCH) for flag in flags)):
        if value == "":
            raise UserError(f"--{name} has no value. Is a shell variable unset?")
        if options.setdefault(name, value) != value:
            raise UserError(f"--{name} is given twice, as {options[name]} and as {value}. Give it once.")
    for group in (CPUS, MEMORY, REQUEUE, _gpu_requests(options)):
        if len(rivals := [f"--{name}" for name in group if name in options]) > 1:
            raise UserError(f"{' and '.join(rivals)} decide the same thing, and SLURM takes only one. Leave one out.")
    gpus = _settle_gpus(options, nodes, gpus_per_node)
    for name in ("cpus-per-gpu", "mem-per-gpu"):
        if name in options and not gpus:
            raise UserError(f"--{name} needs GPUs, and the job has none. Use --cpus or --mem.")
    if "cpus-per-gpu" not in options:
        options.setdefault("cpus-per-task", str(CPUS_PER_GPU * gpus or CPUS_WITHOUT_GPU))
    if not re.fullmatch("0*[1-9][0-9]*", options.get("cpus-per-gpu") or options.get("cpus-per-task") or ""):
        raise UserError("--cpus-per-task and --cpus-per-gpu take a whole number above 0.")
    return options, gpus


def srun_words(flags: Sequence[str]) -> list[str]:
    options = (_parse(flag, "--srun", {}, _REFUSED_BY_SRUN) for flag in flags)
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options]


def for_scoring(options: Options, nodes: int, gpus: int) -> Options:
    """The same request for one node, with one GPU and its share of the CPUs."""
    smaller = dict(options)
    if nodes > 1:  # SLURM gives a job every node that these name
        smaller.pop("nodelist", None)
        smaller.pop("nodefile", None)
    if gpus > 1:
        if options.get("exclusive", "") is None:  # which would hold all of a node's GPUs
            del smaller["exclusive"]
        [(name, requests)] = _gpu_requests(options).items()
        one = ":".join(filter(None, ["gpu" if name == "gres" else "", requests[0][0], "1"]))
        entries = str(options[name]).split(",") if name == "gres" else []
        smaller[name] = ",".join([one, *(entry for entry in entries if not _GPU_GRES.fullmatch(entry))])
        if cpus := options.get("cpus-per-task"):
            smaller["cpus-per-task"] = str(max(1, int(cpus) // gpus))
    return smaller


def _parse(flag: str, option: str, short: dict[str, str], refused: dict[str, str]) -> tuple[str, str | None]:
    text = flag.strip()
    if (letter := re.fullmatch(r"-(\w)[= ]*(.+)?", text, re.DOTALL)) and letter[1] in short:
        name, value = short[letter[1]], letter[2]
    elif long := re.fullmatch(r"(?:--)?([a-z][a-z0-9_-]+)(?:(?:=| +)(.*))?", text, re.DOTALL):
        name, value = "clusters" if long[1] == "cluster" else long[1], long[2]
    else:
        example = "constraint=h100" if short else "container-image=x.sqsh"
        raise UserError(f"{option} '{flag}' is not one option. Give each by its long name: {option} {example}.")
    if name in refused:
        raise UserError(f"{option} cannot take --{name}. {refused[name]}")
    # SLURM takes any unambiguous beginning of a name, which would slip past the checks here.
    if name not in _READ_HERE and (meant := [known for known in (*_READ_HERE, *refused) if known.startswith(name)]):
        raise UserError(f"{option} '{flag}' is cut short. Write the whole name, such as {meant[0]}.")
    return name, value


def _settle_gpus(options: Options, nodes: int, asked: int | None) -> int:
    """Leaves one option for the GPUs in `options`, in the user's spelling, since some clusters know only one."""
    requests = _gpu_requests(options)
    if not requests:
        count = 1 if asked is None else asked
        if count:
            options["gpus-per-node"] = str(count)
        return count
    [(name, kinds)] = requests.items()
    spread = nodes if name == "gpus" else 1
    if any(count % spread for _, count in kinds):
        raise UserError(f"--gpus={options[name]} cannot be shared equally by {nodes} nodes. Use --gpus-per-node.")
    count = sum(count for _, count in kinds) // spread
    if asked not in (None, count):
        raise UserError(
            f"--gpus-per-node is {asked}, but --sbatch {name}={options[name]} gives each node {count}. Leave one out."
        )
    if spread > 1:  # SLURM may spread a total unevenly, and each node starts the same number of ranks
        del options[name]
        options["gpus-per-node"] = ",".join(f"{kind}:{total // spread}".lstrip(":") for kind, total in kinds)
    return count


def _gpu_requests(options: Options) -> dict[str, list[tuple[str, int]]]:
    """The types and counts of each option that asks for GPUs."""
    requests: dict[str, list[tuple[str, int]]] = {}
    for name in (name for name in GPUS if name in options):
        for entry in (options[name] or "").split(","):
            if name == "gres" and not _GPU_GRES.fullmatch(entry):
                continue
            text = _GPU_GRES.sub(r"\1", entry, count=1) if name == "gres" else entry
            match = re.fullmatch(r"(?:([\w.+-]+)[:=])?([0-9]+)", text)
            if not match and (name != "gres" or not re.fullmatch(r"[\w.+-]*", text)):
                raise UserError(f"--{name}={options[name]} gives no number of GPUs. Write one such as 8 or a100:8.")
            requests.setdefault(name, []).append((match[1] or "", int(match[2])) if match else (text, 1))
    return requests
