"""shardir-opt and PassManager, on what lit cannot easily do: odd bytes, failing writes, Python passes."""

import io
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from xdsl.passes import ModulePass

from shardir import PassManager, Program, ShardirError
from shardir.dialects.dist.state import PersistOp
from shardir.dialects.module import body_ops
from shardir.dialects.settings import options_of
from shardir.dialects.text.parser import MAX_BYTES
from shardir.tools.opt import main

LIT = Path(__file__).parents[1] / "lit_tests" / "tools"
MLP = (LIT / "auto-parallel.mlir").read_text()
STATEFUL = "dist.mesh @m = <dp = 2>\n" + (LIT / "annotations.mlir").read_text()


@pytest.fixture
def opt(tmp_path, capsys, monkeypatch):
    """Runs the tool on `in.mlir` in an empty folder, and gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PassManager, "known", dict(PassManager.known))

    def run(source, *flags):
        Path("in.mlir").write_bytes(source.encode() if isinstance(source, str) else source)
        try:
            code = main([*flags, "in.mlir"])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_our_own_ir_needs_no_torch():
    code = "import sys; from shardir.tools.opt import main; assert not main(['--auto-parallel', '--report']); "
    code += "assert not {'torch', 'torch_mlir'} & set(sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code], input=MLP.encode(), check=True, capture_output=True
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(opt, encoding):
    assert opt(MLP.replace("\n", "\r\n").encode(encoding), "--auto-parallel") == opt(
        MLP, "--auto-parallel"
    )


@pytest.mark.parametrize(
    "source, message",
    [
        (b"", "1:1: error: the input is empty"),
        (b"dist.mesh @m = <dp = 2>\n  \xff\x00", "2:3: error: the file is not UTF-8"),
        ("\x00", "1:1: error: Unexpected character"),
        ("dist.mesh @m = <dp = ²>", "1:22: error: unexpected character"),
        ('"' + "a" * 10_000, "1:1: error: End of file"),
        ("builtin.module attributes {a = " + "[" * 100_000, "the limit is 64 levels"),
        ("builtin.module {" * 100_000, "the limit is 64 levels"),
        ("func.func @f(%x: " + "tuple<" * 100_000, "the limit is 64 levels"),
        ("builtin.module attributes {a = dense<" + "[" * 100_000, "the limit is 64 levels"),
        (
            "builtin.module attributes {a = dense<1.0> : tensor<1000000x1000000xf32>} {}",
            "too large",
        ),
        ("dist.mesh @m = <dp = " + "9" * 10_000 + ">", "error"),
        (MLP[:-40], "error"),
        (
            MLP.replace("func.return %3 : !dist.tensor<4x8xf32, @m, [dp, _]>", "func.return"),
            ":3: error: func.return",
        ),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_input_gets_a_position(opt, source, message):
    code, out, err = opt(source)
    assert (code, out) == (1, "") and re.match(r"in\.mlir:\d+:\d+: error: ", err) and message in err
    assert len(err) < 1000 and "SHARDIR_DEBUG" not in err
    with pytest.raises(ShardirError):
        Program.parse(source)


def test_a_huge_file_is_refused_unread(tmp_path, capsys):
    with open(tmp_path / "huge.mlir", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    assert main([str(tmp_path / "huge.mlir")]) == 1 and "too large" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--propogate"], "did you mean '--propagate'"),
        (["-p", "propogate"], "did you mean 'propagate'"),
        (["-p", "propagate{"], "bad pipeline"),
        (["--auto-parallel=zeero=1"], "did you mean 'zero'"),
        (["--auto-parallel{zero=x}"], "zero takes an integer"),
        (["--auto-parallel{zero=4}"], "the choices are 0, 1, 2, 3"),
        (["--auto-parallel{cluster=h1000}"], "unknown cluster"),
        (["--auto-parallel", "--localize{rank=4}"], "rank 4 is not in the mesh"),
        (["--mesh", "dp=3"], "the program declares <dp = 2, tp = 2>"),
        (["--mesh", "dp=2,dp=2"], "repeated"),
        (["--shard", "arg9=[_]"], "matches nothing"),
        (["--shard", "down=[tp]"], "has rank 2"),
        (["--shard", "x=[tp, _]"], "conflicts with the layout [dp, _]"),
        (["--plan", "missing.json"], "cannot read missing.json"),
        (["--plan", '{"down": }'], "--plan:1:10: error: bad JSON"),
        (["--load", "missing.py"], "cannot load passes"),
        (["-o", "missing/out.mlir"], "cannot write"),
    ],
    ids=str,
)
def test_bad_flags(opt, flags, message):
    code, out, err = opt(MLP, *flags)
    assert code != 0 and not out and message in err


def test_the_output_file_is_whole_or_as_it_was(opt, monkeypatch):
    Path("out.mlir").write_text("old")
    assert opt(MLP + "// -----\nbad", "--split-input-file", "-o", "out.mlir")[0] == 1
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device"))
        )
        assert "No space left" in opt(MLP, "-o", "out.mlir")[2]
    assert Path("out.mlir").read_text() == "old" and sorted(os.listdir()) == ["in.mlir", "out.mlir"]
    assert opt(MLP, "-o", "out.mlir")[:2] == (0, "") and Path("out.mlir").read_text() == opt(MLP)[1]


def test_every_dump_carries_on_to_the_same_result(opt, monkeypatch, capsys):
    _, final, err = opt(STATEFUL, "--auto-parallel", "--localize=rank=1", "--print-ir-after-all")
    dumps = re.split(r"// -----// IR Dump After .*\n", err)[1:]
    assert len(dumps) == 32
    for dump in dumps:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(dump.encode())))
        assert (
            main(["-p", "auto-parallel,localize{rank=1}"]) == 0 and capsys.readouterr().out == final
        )


def test_timing_names_each_pass(opt):
    assert re.search(
        r"parse\n.* propagate\n.*\n.* total\n$", opt(MLP, "--propagate", "--timing")[2]
    )


def test_unmet_and_unexpected_diagnostics_fail(opt):
    assert (
        "was not produced"
        in opt("// expected-error @below {{x}}\n" + MLP, "--verify-diagnostics")[2]
    )
    assert "unexpected error" in opt("bad", "--verify-diagnostics")[2]
    assert opt("bad // expected-error-re {{unknown {{.*}} 'bad'}}", "--verify-diagnostics")[0] == 0


def test_options_in_every_spelling():
    text = 'auto-parallel{zero=1, sequence-parallel memory_limit=1.5GiB recompute=a.*,"b c" plan=megatron}, overlap'
    first, _ = PassManager.parse(f"builtin.module({text})").passes
    assert (first.zero, first.sequence_parallel, first.memory_limit) == (1, True, 3 << 29)
    assert (first.recompute, first.plan) == (("a.*", "b c"), "megatron")
    assert PassManager.parse(str(first)).passes == [first]


def test_a_compiled_program_keeps_its_options():
    program = PassManager(["auto-parallel"]).run(Program.parse(STATEFUL))
    with pytest.raises(ShardirError, match="compiled already"):
        PassManager.parse("auto-parallel{zero=3}").run(program)
    assert options_of(program.module).zero is None


@dataclass(frozen=True)
class LoseMark(ModulePass):
    name = "lose-mark"

    def apply(self, ctx, op):
        for persist in [inner for inner in body_ops(op) if isinstance(inner, PersistOp)]:
            persist.detach()


def test_a_users_pass_is_run_and_checked(opt):
    with pytest.raises(ShardirError, match=r"no persistable value.*after the pass lose-mark"):
        PassManager(["propagate", LoseMark()]).run(Program.parse(STATEFUL))
    assert "after the pass lose-mark" in opt(STATEFUL, "--load", __name__, "--lose-mark")[2]


@pytest.fixture(scope="module")
def stock_mlp():
    from torch_mlir import fx

    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
    return fx.export_and_import(model, torch.randn(4, 64), output_type="torch").operation


def test_stock_files(opt, stock_mlp):
    bytecode = io.BytesIO()
    stock_mlp.write_bytecode(bytecode)
    for source in ("\ufeff" + str(stock_mlp).replace("\n", "\r\n"), bytecode.getvalue()):
        code, out, _ = opt(source, "--auto-parallel", "--mesh", "dp=2", "--shard", "arg0=[dp, _]")
        assert code == 0 and "-> !dist.tensor<4x64xf32, @m, [dp, _]>" in out
        assert "give one, as in --mesh" in opt(source)[2]


def test_a_memory_limit_splits_a_stock_mlp_by_column_and_then_by_row(opt, stock_mlp):
    out = opt(
        str(stock_mlp), "--mesh", "tp=2", "--auto-parallel=memory_limit=100kB", "--print-plan"
    )[1]
    weights = [layout for layout in json.loads(out).values() if "," in layout][:2]
    assert weights == ["[_, tp]", "[tp, _]"]  # torch-mlir has folded the transposes into them
