"""`public_api.txt` lists what is public. A line that changes or goes may need an upgrade step in CHANGELOG.md."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer
from processes import python, run_all

import meshloom as ml
from meshloom._checkpoint.io.unmatched import Unmatched
from meshloom._checkpoint.run.manager import Saved
from meshloom._cli.main import build_app
from meshloom._compiler.report.hlo import Collective
from meshloom._layout.assignment import DeviceAssignment
from meshloom._layout.formats import Placed
from meshloom._loop.check import Check
from meshloom._loop.explain import Leaf, Report
from meshloom._planner.result.candidate import Candidate, LargeArray
from meshloom._planner.targets.chips import Chip
from meshloom._torch.net import Net
from meshloom._train.api import Run
from meshloom._train.objectives.interface import Scores

TESTS = Path(__file__).parent
# Users get these from a call, and never name or construct their classes.
RETURNED = {
    "assignment": DeviceAssignment,
    "candidate": Candidate,
    "check": Check,
    "chip": Chip,
    "collective": Collective,
    "large_array": LargeArray,
    "leaf": Leaf,
    "net": Net,
    "placed": Placed,
    "report": Report,
    "run": Run,
    "saved": Saved,
    "scores": Scores,
    "unmatched": Unmatched,
}
PROTOCOLS = {"__array__", "__enter__", "__getitem__", "__iter__", "__jax_array__", "__len__", "__next__"}


def signature(function):
    """The parameters and their defaults, with no `self` and no annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def members(owner, cls):
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("meshloom"):
            on_instances = re.findall(r"\bself\.(\w+)", inspect.getsource(base))
            names.update(vars(base), inspect.get_annotations(base), on_instances)
    for name in sorted(names):
        if name in PROTOCOLS:
            yield f"{owner}.{name}"
        elif not name.startswith("_"):
            value = getattr(cls, name, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{owner}.{name}{signature(value) if is_method else ''}"


def contents(owner, package):
    submodules = [module.name for module in pkgutil.iter_modules(package.__path__)]
    for name in sorted({*dir(package), *vars(package), *submodules}):
        if name.startswith("_"):
            continue
        assert name in package.__all__, f"{owner}.{name} is public by accident"
        value, path = getattr(package, name), f"{owner}.{name}"
        if inspect.ismodule(value):
            yield from contents(path, value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield f"{path}, a {value.__base__.__name__}"
        else:
            yield path if value is ml.Plan else path + signature(value)  # Users never construct a plan.
            yield from members(path, value) if inspect.isclass(value) else ()


def commands(words, command):
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{words} {name}", inner)
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        spellings = [parameter.name.upper()] if is_argument else parameter.opts + parameter.secondary_opts
        yield " ".join([words, *spellings])


def public_api():
    return [
        *contents("ml", ml),
        *(line for name, cls in RETURNED.items() for line in members(name, cls)),
        *commands("meshloom", typer.main.get_command(build_app())),
    ]


def test_names_signatures_and_flags_are_as_listed():
    listed = [line for line in (TESTS / "public_api.txt").read_text().splitlines() if line]
    assert sorted(public_api()) == sorted(listed)


def test_the_reference_mentions_every_name():
    words = set(re.findall(r"\w+", (TESTS.parent / "docs" / "api.md").read_text(encoding="utf-8")))
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in public_api()}
    assert names - PROTOCOLS - words == set()


HELP = """
import sys
from meshloom._cli.main import main

commands = [[name] for name in ("train", "data", "generate", "launch", "checkpoint", "topology", "plan", "doctor")]
for words in ([], *commands, ["checkpoint", "convert"], None):
    sys.argv = ["meshloom", "--version"] if words is None else ["meshloom", *words, "--help"]
    try:
        main()
    except SystemExit as ended:
        assert ended.code == 0, words
assert not {"jax", "jaxlib"} & sys.modules.keys(), "JAX was imported"
"""

IMPORTS = """
import importlib, os, pkgutil, signal, threading
import jax, optax, tensorstore

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), dict(jax.config.values), threading.active_count(), handlers

before = settings()
import meshloom
# The GPU's kernels are imported only to compile for one. JAX's Mosaic sets variables, and its Triton may be absent.
left_out = "meshloom.__main__", "meshloom._ops.attention.mosaic", "meshloom._ops.attention.triton"
for module in pkgutil.walk_packages(meshloom.__path__, "meshloom."):
    if module.name not in left_out:
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name == "torch" and ("._torch." in module.name or "._transformers." in module.name), error
assert settings() == before, "an import changed a setting"
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once it has started.
"""


@pytest.mark.processes
def test_help_loads_no_jax():
    (done,) = run_all([python(HELP)])
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Usage:") == 10
    assert done.stdout.endswith(f"meshloom {ml.__version__}\n")


@pytest.mark.processes
def test_importing_changes_nothing():
    (done,) = run_all([python(IMPORTS)])
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
