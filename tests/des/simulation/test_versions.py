"""Identifying the code of dude-des."""

from des.simulation.versions import compute_code_version


def test_code_version_depends_on_the_source_and_not_on_how_it_was_installed(tmp_path):
    def write_and_compute(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return compute_code_version(tmp_path)

    version = write_and_compute("des/a.py", b"x = 1\n")
    assert write_and_compute("des/a.py", b"x = 1\r\n") == version
    for name in ("des/scenarios/b.py", "des/._a.py", "des/.ipynb_checkpoints/a.py", "numpy/a.py"):
        assert write_and_compute(name, b"y = 1\n") == version
    edited_version = write_and_compute("des/a.py", b"x = 2\n")
    assert len({version, edited_version, write_and_compute("workloads/io/a.py", b"z")}) == 3
