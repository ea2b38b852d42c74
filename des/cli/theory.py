"""The command `des theory`."""

import math
from enum import StrEnum

import typer

from des.cli.options import OverridesOption, ScenarioArgument, load_scenario
from des.cli.output import EXIT_FAILURE, format_assignments, print_table, print_text
from workloads.common.errors import InputError
lazy from des.study.plan import PreparedConfig, Study
lazy from des.theory.bounds import (
    BoundCheck,
    MeasuredRun,
    check_bounds,
    measure_run,
    validate_theory_assumptions,
)


class _Verdict(StrEnum):
    HOLDS = "holds"
    FAILS = "FAILS"
    STEP_TOO_LARGE = "step too large"
    TOO_FEW_UPDATES = "too few updates"


def theory(file: ScenarioArgument, overrides: OverridesOption = None) -> None:
    """Measure DuDe's lemmas and theorem on a scenario, against their bounds."""
    all_configs = Study(load_scenario(file, overrides)).prepared_configs
    dude_configs = [
        prepared for prepared in all_configs if prepared.config.algorithm.kind == "dude"
    ]
    for prepared in dude_configs or all_configs:
        validate_theory_assumptions(prepared.config)
    checks = []
    for prepared in dude_configs:
        config = prepared.config
        step_sizes = ["theory"] if config.has_step_size_search else config.step_sizes
        for step_size in filter(None, step_sizes):
            checks += _run_checks(prepared, step_size)
    if not checks or _Verdict.FAILS in map(_get_verdict, checks):
        raise typer.Exit(EXIT_FAILURE)


def _run_checks(prepared_config: PreparedConfig, step_size: float | str) -> list[BoundCheck]:
    """Measure all seeds at `step_size`, and print and return the checks, if there are any."""
    print_text(format_assignments(prepared_config.columns | {"step_size": step_size}))
    try:
        runs = [
            measure_run(prepared_config.config, seed, prepared_config.dataset, step_size)
            for seed in prepared_config.seeds
        ]
    except InputError as error:
        print_text(f"{error}\n")
        return []
    _print_constants(runs)
    checks = check_bounds(runs)
    _print_checks(checks)
    return checks


def _format_range(values: list[float]) -> str:
    low, high = f"{min(values):.6g}", f"{max(values):.6g}"
    return low if low == high else f"{low} to {high}"


def _print_constants(runs: list[MeasuredRun]) -> None:
    fields_by_symbol = {
        "n": "worker_count",
        "L": "smoothness",
        "sigma^2": "variance",
        "Delta": "initial_gap",
        "tau_max": "tau_max",
        "T": "update_count",
    }
    constants = [
        f"{symbol} = {_format_range([getattr(run.constants, field) for run in runs])}"
        for symbol, field in fields_by_symbol.items()
    ]
    print_text(f"{', '.join(constants)}; {len(runs)} seed(s)")
    step_sizes = _format_range([run.step_size for run in runs])
    max_step_sizes = _format_range([run.constants.max_step_size for run in runs])
    is_satisfied = all(run.step_size <= run.constants.max_step_size for run in runs)
    print_text(
        f"eta = {step_sizes}. The step condition eta <= 1/(64 L tau_max) = {max_step_sizes} "
        f"{'holds' if is_satisfied else 'does not hold'}.\n"
    )


def _get_verdict(check: BoundCheck) -> _Verdict:
    if not check.is_applicable:
        return _Verdict.STEP_TOO_LARGE
    if math.isnan(check.standard_error):
        return _Verdict.TOO_FEW_UPDATES
    return _Verdict.HOLDS if check.is_satisfied else _Verdict.FAILS


def _print_checks(checks: list[BoundCheck]) -> None:
    rows = [
        [
            check.name,
            f"{check.measured:.4g}",
            check.relation,
            f"{check.bound:.4g}",
            f"{check.standard_error:.2g}",
            _get_verdict(check),
        ]
        for check in checks
    ]
    print_table(["", "measured", "", "bound", "std. error", ""], rows)
    print_text()
