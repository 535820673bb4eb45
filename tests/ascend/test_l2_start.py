from tests.support import run_script


def test_l2_without_torch_npu_ends_the_process_before_its_code_runs(tmp_path):
    (tmp_path / "probe.yaml").write_text("dump_path: out\nlevel: L2\n")
    done = run_script(tmp_path, "import npu_probe, torch; print('ran')", check=False, NPU_PROBE="probe.yaml")
    assert (done.returncode, done.stdout) == (2, "")
    assert "torch_npu, which is not installed" in done.stderr
    assert not (tmp_path / "out").exists()
