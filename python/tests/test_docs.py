"""The snippets, commands and links of the docs, and the examples."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("adapters/*/README.md")]
IS_FULL = os.environ.get("FLASH_ATTN_HIP_TEST_FULL", "") not in ("", "0")
TORCHRUN = "torchrun", "--standalone", "--nproc-per-node=2"

# Commands that install or test something, each with the file that runs it and the words there.
RUN_ELSEWHERE = {
    r"cargo run --release -- (bench|doctor)": ("tests/package.rs", "cargo run --release -- doctor"),
    r"(FLASH_ATTN_HIP_ARCHS=\w+ )?pip install \..*": ("python/tests/test_install.py", '"install"'),
    r"\S+ cargo install .*": ("tests/package.rs", "cargo install --locked --path ."),
    r".* -m flash_attn_hip.launch .*": ("python/tests/test_launch.py", "flash_attn_hip.launch"),
    r"scripts/test": (".ci/run", "scripts/test"),
    r"scripts/test-windows": ("scripts/test", "scripts/test-windows"),
    r"scripts/test-neon|cargo test --lib cpu::": ("scripts/test", "scripts/test-neon"),
    r"(scripts/sim sm_80 )?scripts/gpu-check": ("tests/gpu_check.rs", "scripts/gpu-check"),
    r".* scripts/wheel": ("scripts/test", "scripts/wheel"),
    r"scripts/sim \w+ cargo run --example raw_pointers": ("tests/build.rs", '"raw_pointers"'),
    r"cargo run .*--example train_\w+": ("scripts/test-adapters", "cargo test"),
    r"hf download .*": ("scripts/test-adapters", "hf download"),
    r"cargo run .*--package smollm2 .*": ("scripts/test-adapters", "--package smollm2"),
    r"scripts/test-adapters --build \w+": ("scripts/test-adapters", "rehearse_the_build"),
    r"python examples/finetune_gpt2.py.*": ("python/tests/test_docs.py", "--tokens=128"),
    r"torchrun .*train_distributed.py.*": ("python/tests/test_docs.py", 'f"--method={method}"'),
}
# These build the crate or time something, so only the full run has them.
IS_SLOW = re.compile(r"cargo |python (-m )?benches|tar |flash-attn-hip bench|flash-attn-hip check$")
# What makes a command short, and keeps it from rewriting the docs.
SHORTENINGS = {
    r"(benches/distributed.py)": r"\1 --tokens 256",
    r"--suite --scaling --plot \S+": "--dtype bf16 --rounds 1",
    r"(benches/compare_sparse.py)": r"\1 --tokens 512 --rounds 1",
    r"--wide": "--wide --dtype bf16 --rounds 1",
    r"(compare_accuracy.py cpu) hip:0": r"\1",
    # The Rust tests run all of it.
    r"gfx1101,gfx1201,sm_80,sm_90,\S+ (cargo test.*)": r"sm_90 \1 tail_behind",
    r"(cargo test --test (sweep|errata)|cargo bench --manifest-path \S+)": r"\1 --no-run",
    r"(check( --device \S+)?)$": r"\1 --only random",
    r"FLASH_ATTN_HIP_UPDATE_DOCS=1 ": "",
}


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", page.read_text(), re.M | re.S)
    return [textwrap.dedent(block) for _, block in found]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [" ".join(line.split(" # ")[0].split()) for line in lines]


def having(what):
    return pytest.mark.parametrize("page", list(filter(what, PAGES)), ids=lambda page: page.stem)


@having(lambda page: blocks(page, "python"))
def test_python_snippets_run(page, tmp_path):
    for snippet in blocks(page, "python"):
        if "init_process_group" in snippet:
            (tmp_path / "snippet.py").write_text(snippet)
            subprocess.run([*TORCHRUN, tmp_path / "snippet.py"], check=True)
        else:
            exec(snippet, {})


@having(lambda page: blocks(page, "rust"))
def test_rust_snippets_are_doctests(page):
    crate = page.parent if (page.parent / "Cargo.toml").exists() else ROOT
    assert f'include_str!("../{page.relative_to(crate)}")' in (crate / "src/lib.rs").read_text()


@pytest.fixture
def login_node(tmp_path):
    """The checkout, as links, on a cluster whose scheduler gives out one simulated MI210."""
    for entry in ROOT.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    report = "HSA Agents\nAgent 1\n  Name: gfx90a\n  Device Type: GPU\n  Wavefront Size: 64(0x40)\n"
    (tmp_path / "node.txt").write_text(report)
    (tmp_path / "bin").mkdir()
    for name, script in {"srun": 'shift 2; exec "$@"', "rocminfo": f"echo '{report}'"}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    if not shutil.which("flash-attn-hip") or "FLASH_SIM_ARCHS" not in os.environ:
        pytest.skip("run it with `scripts/sim gfx90a`, where the package is installed")
    settings = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "FLASH_SIM_ARCHS": "gfx90a"}
    return {"cwd": tmp_path, "env": os.environ | settings}


# `tests/cli/manual.rs` runs those of the command's own page.
@having(lambda page: commands(page) and page.name != "cli.md")
def test_commands_run(page, login_node):
    for command in commands(page):
        places = [place for known, place in RUN_ELSEWHERE.items() if re.fullmatch(known, command)]
        for file, words in places:
            assert words in (ROOT / file).read_text()
        if places or (IS_SLOW.search(command) and not IS_FULL):
            continue
        for pattern, replacement in SHORTENINGS.items():
            command = re.sub(pattern, replacement, command)
        # Cargo would build everything again under another path.
        where = login_node | ({"cwd": ROOT} if "cargo " in command else {})
        subprocess.run(["bash", "-o", "pipefail", "-c", command], check=True, **where)


@having(bool)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
    if page.parent.name == "docs":
        assert f"(docs/{page.name})" in (ROOT / "README.md").read_text()


def test_fine_tuning_keeps_every_head_within_one_percent():
    command = [sys.executable, ROOT / "examples/finetune_gpt2.py", "--steps=2", "--tokens=128"]
    rows = [line.split("|") for line in subprocess.check_output(command, text=True).splitlines()]
    ours, theirs = ([float(cell.strip(" %")) for cell in row[2:-1]] for row in rows[-2:])
    assert ours[0] == pytest.approx(theirs[0], abs=0.1)
    assert max(ours[2:]) <= 1


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_training_over_two_ranks_learns_what_only_one_of_them_holds(method):
    example = ROOT / "examples/train_distributed.py", f"--method={method}", "--tokens=32"
    losses = re.findall(r"loss (\S+)", subprocess.check_output([*TORCHRUN, *example], text=True))
    assert float(losses[0]) > 4 and float(losses[-1]) < 0.2
