"""The files that a calibration writes: relocation, overwriting and atomicity."""

import errno
import shlex
import shutil

import pandas as pd
import pytest

import des
from tests.des.calibration.job_logs import (
    PERIODIC_STAGE_TIMES,
    calibrate_log,
    make_fifo_server_log,
    make_periodic_log,
    read_stage_times,
)
from tests.helpers import raises_error

pytestmark = pytest.mark.usefixtures("short_simulation")


def test_printed_command_doubles_cluster_after_files_are_moved(working_directory, run_cli):
    log = make_fifo_server_log([lambda: 1, lambda: 3], lambda: 0, job_count=40)
    log.drop(columns="handled_at").to_csv("log.csv", index=False)
    (working_directory / "first").mkdir()
    output = run_cli("calibrate", "log.csv", "--out", "first/~1e3: #.yaml").stdout
    shutil.move("first", "moved")
    _, *arguments = shlex.split(output.splitlines()[-1].replace("first", "moved"))
    assert run_cli(*arguments, "--out", "out", "--quiet").returncode == 0
    job_counts_by_timeline = des.Results("out").workers.groupby("timeline")["used_jobs"]
    job_counts = sorted(counts.tolist() for _, counts in job_counts_by_timeline)
    assert job_counts == [[150, 50], [150, 50, 150, 50]]


@pytest.mark.parametrize("name", ["c.yaml", "c.times.parquet"])
def test_force_overwrites_output_but_never_log(working_directory, name):
    (working_directory / name).write_text("original")
    with raises_error("file_exists", key="out", mentions=name):
        calibrate_log(make_periodic_log())
    with raises_error("invalid_output_path", key="out", mentions=name):
        des.calibrate(name, "c.yaml", force=True)
    assert (working_directory / name).read_text() == "original"
    calibration = calibrate_log(make_periodic_log(), force=True)
    assert read_stage_times(calibration.times_path) == PERIODIC_STAGE_TIMES


def test_full_disk_leaves_no_partial_files(working_directory, monkeypatch):
    to_parquet = pd.DataFrame.to_parquet

    def write_or_fail(table, file, **options):
        if file.name.startswith(".c."):  # the temporary name of c.times.parquet
            raise OSError(errno.ENOSPC, "No space left on device")
        to_parquet(table, file, **options)

    monkeypatch.setattr(pd.DataFrame, "to_parquet", write_or_fail)
    with pytest.raises(OSError) as caught:
        calibrate_log(make_periodic_log())
    assert caught.value.errno == errno.ENOSPC
    assert [path.name for path in working_directory.iterdir()] == ["log.csv"]
