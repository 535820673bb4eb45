"""`npu-probe replay`."""

import contextlib
import sys
from pathlib import Path

import click

from npu_probe.analysis.single.replay import conclude_replay
from npu_probe.checking.tally import Failure, Tally
from npu_probe.cli.output import finish
from npu_probe.config.values import numbers
from npu_probe.errors import ConfigError, DumpError, ProbeError
from npu_probe.interop.loading import load
from npu_probe.report.replay import format_replay
from npu_probe.storage.format import FORMAT_NAME
from npu_probe.storage.reader import Run

_MOST_REPROS = 10
_DEFAULT_MEMORY = 8  # GiB


def _checked(text: str) -> str:
    """The text of --steps or --ranks. It is kept as typed, for the command that a gap suggests."""
    numbers(text)
    return text


@click.command()
@click.argument("dump")
@click.option("--references", multiple=True, metavar="MODULE", help="A .py file or module that registers references.")
@click.option("--accept", multiple=True, metavar="GLOB", help="Operators or modules that may stay unchecked.")
@click.option("--repro", type=click.Path(file_okay=False, path_type=Path), help="Write a script for each bad operator.")
@click.option("--steps", type=_checked, default="all", metavar="NUMBERS", help="Such as 0,4-6. By default, all.")
@click.option("--ranks", type=_checked, default="all", metavar="NUMBERS", help="Written like --steps.")
@click.option(
    "--max-memory",
    type=click.FloatRange(0.5, 2**20),
    default=_DEFAULT_MEMORY,
    metavar="GIB",
    help=f"By default, {_DEFAULT_MEMORY}.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
def replay(
    dump: str,
    references: tuple[str, ...],
    accept: tuple[str, ...],
    repro: Path | None,
    steps: str,
    ranks: str,
    max_memory: float,
    as_json: bool,
) -> None:
    """Run each operator of DUMP again in float64 on the CPU, and name those whose recorded result is wrong.

    Exits 0 if every call is right or accepted, 1 if an operator is wrong, and 2 if it cannot tell.
    """
    run = load(dump)
    if run.header().format != FORMAT_NAME:
        raise DumpError(f"{run.path} is another tool's dump, which lacks arguments. Record with npu_probe.")
    wanted_steps, wanted_ranks = numbers(steps), [rank for rank in run.ranks if rank in numbers(ranks)]
    chosen = [(step, rank) for rank in wanted_ranks for step in run.steps_of(rank) if step in wanted_steps]
    if run.steps and not chosen:
        held = f"steps {run.steps[0]} to {run.steps[-1]} of ranks {run.ranks}"
        raise ConfigError(f"--steps and --ranks select nothing: {run.path} has {held}. Choose among those.")
    if repro is not None and any(repro.glob("repro_*")):
        raise ConfigError(f"{repro} holds repro scripts already. Remove them, or give another folder.")
    from npu_probe.checking import dumps
    from npu_probe.checking.references import load_references, registered

    tally, size = Tally(accept), int(max_memory * 2**30)
    with contextlib.redirect_stdout(sys.stderr):  # a reference may print
        for module in references:
            load_references(module)
        with dumps.bounded_memory(size):
            for step, rank in sorted(chosen):
                for record in run.records(step, rank):
                    if outcome := dumps.replay_record(record, run.header(rank).flags, size):
                        tally.add(record, outcome)
            scripts, notes = _write_repros(run, tally, repro, size) if repro else ([], [])
    seen = tally.operators | {op.rpartition(".")[0] for op in tally.operators}
    notes += [f"The reference for {name} matches no operator in the dump." for name in registered if name not in seen]
    flags = [("--references", each) for each in references] + [("--accept", each) for each in accept]
    flags += [(flag, text) for flag, text in (("--steps", steps), ("--ranks", ranks)) if text != "all"]
    if max_memory != _DEFAULT_MEMORY:
        flags.append(("--max-memory", f"{max_memory:g}"))
    result = conclude_replay(run, tally, ["npu-probe", "replay", dump, *(word for flag in flags for word in flag)])
    result.repro = scripts
    result.notes += notes
    finish(result, format_replay(result), as_json)


def _write_repros(run: Run, tally: Tally, folder: Path, max_memory: int) -> tuple[list[str], list[str]]:
    """Write a script for each wrong operator. Returns the scripts, and why any is missing."""
    from npu_probe.checking.repro import write_repro

    firsts: dict[str, Failure] = {}
    for failure in tally.failures.values():
        firsts.setdefault(failure.record.op, failure)
    scripts: list[str] = []
    notes = [f"Only the first {_MOST_REPROS} operators got a repro."] if len(firsts) > _MOST_REPROS else []
    for failure in list(firsts.values())[:_MOST_REPROS]:
        step = list(run.records(failure.record.step, failure.record.rank))
        record = next(each for each in step if each.id == failure.record.id)
        stem = folder / f"repro_{len(scripts) + 1}"
        try:
            scripts.append(str(write_repro(stem, record, step, failure.outcome, run.header(record.rank), max_memory)))
        except (ProbeError, OSError, RuntimeError, MemoryError) as error:
            notes.append(f"No repro for {record.op}: {error}")
    return scripts, notes
