"""`python -m flash_attn_hip.launch` runs programs that know nothing of us."""

import subprocess
import sys
import textwrap

import pytest

ATTEND = """
def attend(*_):
    import torch
    torch.nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3)
"""
LAUNCH = "-m", "flash_attn_hip.launch"


def report(taken):
    return f"Attention calls: {taken} taken by flash_attn_hip, 0 passed on to PyTorch"


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments):
        (tmp_path / "app").mkdir()
        (tmp_path / "app/main.py").write_text(ATTEND + textwrap.dedent(source))
        (tmp_path / "app/neighbour.py").write_text("")
        command = sys.executable, *arguments
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


def test_a_script_sees_what_python_would_show_it(run):
    source = """
        import sys, neighbour
        print(__name__, sys.argv, "torch" in sys.modules)
        attend()
        sys.exit(3)
    """
    result = run(source, *LAUNCH, "app/main.py", "-m", "--help")
    assert result.stdout == "__main__ ['app/main.py', '-m', '--help'] False\n"
    assert result.returncode == 3 and report(1) in result.stderr


def test_a_module_that_fails(run):
    result = run("import sys; raise KeyError(sys.argv[1:])", *LAUNCH, "-m", "app.main", "x")
    assert result.returncode == 1
    assert "KeyError: ['x']" in result.stderr and report(0) in result.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_processes_that_the_program_starts(run, method):
    source = f"""
        import multiprocessing
        if __name__ == "__main__":
            for work in (attend, print):
                child = multiprocessing.get_context("{method}").Process(target=work)
                child.start()
                child.join()
    """
    result = run(source, *LAUNCH, "app/main.py")
    assert result.stderr.splitlines() == [report(1), report(0)]


def test_under_torchrun(run):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    result = run("attend()", *torchrun, *LAUNCH, "app/main.py")
    assert result.returncode == 0
    assert all(f"[rank {rank}] {report(1)}" in result.stderr for rank in (0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "name the program"), (("x.py",), "no file 'x.py'"), (("-m", "x"), "no module 'x'")],
)
def test_a_program_that_is_not_there(run, arguments, message):
    result = run("", *LAUNCH, *arguments)
    assert result.returncode == 2 and message in result.stderr


def test_importing_registers_and_does_not_activate(run):
    source = """
        import flash_attn_hip
        import torch
        attend()
        listed = "flash_attn_hip" in torch.nn.attention.list_flash_attention_impls()
        print(listed, torch.nn.attention.current_flash_attention_impl(), flash_attn_hip.summary())
    """
    assert run(source, "app/main.py").stdout == f"True None {report(0)}\n"


def test_the_compilers_cache_keeps_runs_with_and_without_us_apart(run, tmp_path):
    source = """
        import torch
        attend = torch.compile(torch.nn.functional.scaled_dot_product_attention)
        with torch.profiler.profile() as profile:
            attend(*[torch.ones(1, 1, 2, 8)] * 3)
        print(any(event.name.startswith("flash_attn_hip::") for event in profile.events()))
    """
    assert run(source, *LAUNCH, "app/main.py").stdout == "True\n"
    plain = subprocess.check_output([sys.executable, "app/main.py"], cwd=tmp_path, text=True)
    assert plain == "False\n"


def test_varlen_attn_is_reached_when_it_is_imported_later(run):
    source = """
        import sys, torch
        assert "torch._dynamo" not in sys.modules
        from torch.nn.attention.varlen import varlen_attn
        x, starts = torch.ones(3, 1, 8), torch.tensor([0, 3], dtype=torch.int32)
        varlen_attn(x, x, x, starts, starts, 3, 3)
    """
    result = run(source, *LAUNCH, "app/main.py")
    assert result.returncode == 0 and report(1) in result.stderr
