"""`meshloom launch`: start the processes of a job on this machine."""

from typing import Annotated

import typer
from typer import Argument, Option


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(launch)


def launch(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="What each process runs.")],
    processes: Annotated[int, Option("--processes", "-n", min=1, help="Processes on this machine.")] = 1,
    hosts: Annotated[int, Option(min=1, help="Machines in the job. Launch on each, with one MESHLOOM_SECRET.")] = 1,
    host_index: Annotated[int, Option(min=0, help="This machine's number, from 0.")] = 0,
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="A free port on machine 0.", show_default="a port on loopback"),
    ] = None,
    max_restarts: Annotated[int, Option(min=0, help="How often to start again after a failure.")] = 0,
    min_processes: Annotated[
        int | None,
        Option(min=1, help="Go on without a lost host, so long as the job has this many.", show_default="all"),
    ] = None,
    stall_timeout: Annotated[
        float | None,
        Option(help="Seconds that a rank may keep others waiting with no sign of work.", show_default="300"),
    ] = None,
    startup_timeout: Annotated[
        float | None, Option(help="Seconds to wait for all ranks to start.", show_default="300")
    ] = None,
    grace: Annotated[float, Option(min=0, help="Seconds for the ranks to end after a signal.")] = 30,
    pin: Annotated[bool, Option(help="Give each process its own cores, if there are enough.")] = True,
) -> None:
    """Start several processes as one job, such as: meshloom launch -n 2 -- python train.py"""
    from meshloom._cluster.launch import launcher
    from meshloom._cluster.launch.settings import Launch

    settings = Launch(
        command=command,
        processes=processes,
        hosts=hosts,
        host_index=host_index,
        coordinator=coordinator,
        max_restarts=max_restarts,
        min_processes=min_processes,
        stall_timeout=stall_timeout,
        startup_timeout=startup_timeout,
        grace=grace,
        pin=pin,
    )
    raise typer.Exit(launcher.launch(settings))
