"""What is measured, and the targets. It imports no JAX, as each setting gets processes of its own."""

from dataclasses import dataclass, field

# Each JAX peer is compiled with each of these sets of XLA options, and its fastest form counts.
COMPILER_OPTIONS: list[dict[str, object]] = [{}]

PEERS = {
    "jit": "plain jit",
    "annotated": "annotated jit",
    "shard_map": "hand-written shard_map",
    "ddp": "PyTorch DDP",
    "zero": "PyTorch ZeRO",
    "fsdp": "PyTorch FSDP2",
    "tensor": "PyTorch tensor parallel",
    "pipeline": "PyTorch pipeline",
    "by_hand": "Meshloom, by hand",
    "floor": "floor, no communication",
}
TORCH_PEERS = ("ddp", "zero", "fsdp", "tensor", "pipeline")
SLOW_LINK = "tbf rate 2gbit burst 1mb latency 100ms"


@dataclass(frozen=True)
class Setting:
    title: str
    devices: int | None = 2
    """Over all processes. None takes every device there is."""
    processes: int = 1
    model: dict[str, int] | None = field(default_factory=dict)
    """Changes to the reference model. None is the tiny MLP."""
    sequences: int = 2
    microbatches: int = 1
    steps: int = 4
    """In one timing."""
    forms: tuple[str, ...] = ("step", "run")
    """The methods of `Loop` to time, or "plan" for `run` under a plan that was given no hints."""
    peers: tuple[str, ...] = ("jit",)
    targets: tuple[tuple[str, float], ...] = ()
    """The least ratio of our steps a second to a peer's."""
    memory_target: float | None = None
    """The most that our peak memory may be, as a part of donated plain jit's."""
    grows_from: str | None = None
    kind: str = "race"
    job: str = "reference"
    slow_link: bool = False


def _planned(title: str, job: str, over_jit: float | None, *peers: str, **more: object) -> Setting:
    targets = (("by_hand", 1 / 1.1), *[("jit", over_jit)] * bool(over_jit))
    peers = ("jit", "by_hand", *peers)
    return Setting(
        f"{title}, planned",
        processes=2,
        steps=1 if job == "deep" else 3,
        forms=("plan",),
        peers=peers,
        targets=targets,
        job=job,
        **more,
    )


SETTINGS = {
    "processes": Setting(
        "Reference job, 2 processes with one device each",
        processes=2,
        peers=("jit", "annotated", "shard_map", "ddp", "zero", "fsdp", "floor"),
        targets=(
            ("jit", 1.35),
            ("annotated", 1.5),
            ("shard_map", 1.0),
            ("zero", 1.1),
            ("fsdp", 1.1),
            ("ddp", 1.0),
        ),
        memory_target=0.7,
    ),
    "planned": _planned("Reference job", "reference", 1.5, "tensor"),
    "planned-slow": _planned("Reference job, slow link", "reference", 4.1, "tensor", slow_link=True),
    "deep": _planned("Deep job", "deep", None, "tensor", "pipeline"),
    "deep-slow": _planned("Deep job, slow link", "deep", 1.4, "tensor", "pipeline", slow_link=True),
    "experts": _planned("Mixture of experts", "experts", None),
    "microbatches": Setting(
        "Reference job, 2 processes, 4 microbatches",
        processes=2,
        microbatches=4,
        steps=2,
        targets=(("jit", 1.5),),
    ),
    "eight": Setting(
        "Reference job, 8 devices in one process",
        devices=8,
        steps=2,
        targets=(("jit", 1.15), ("jit", 1.3)),
        memory_target=0.4,
    ),
    "tokens": Setting("1,024 tokens a device, 2 devices", sequences=16, steps=2, targets=(("jit", 1.0),)),
    "tiny": Setting(
        "A tiny MLP with 200 state leaves, 2 devices, `run` against a Python loop",
        model=None,
        sequences=8,
        steps=512,
        forms=("run",),
        targets=(("jit", 2.0),),
    ),
    "two": Setting("Reference job, 2 devices in one process", memory_target=0.7),
    "tenfold": Setting(
        "Ten times the weights, 2 devices",
        model={"width": 768, "layers": 14, "heads": 12},
        steps=1,
        forms=("step",),
        grows_from="two",
    ),
    "native": Setting("Reference job on the devices that JAX finds", devices=None),
    "compile": Setting("Compile time of the reference job, 8 devices", devices=8, kind="compile"),
    "compile2": Setting("Compile time of the reference job, 2 processes", processes=2, kind="compile"),
    "leaves": Setting("The first step of a state of 1,000 small leaves, 8 devices", devices=8, kind="leaves"),
    "pass": Setting("The pass's own time, 8 devices", devices=8, kind="pass"),
}
