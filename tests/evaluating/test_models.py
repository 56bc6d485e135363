"""KernelBench solutions: whose weights they get, and parameters that start as a constant."""

import functools

import pytest
from dialects import MODEL, MODEL_NEW, write
from making import check_files, evaluate

import kernelgauge as kg
from kernelgauge.cli.main import main
from kernelgauge.dataset.kernelbench import definition_from
from kernelgauge.dataset.standings import results_of
from kernelgauge.evaluating.sizing import sized


def model(name, layers, answer):
    return f"class {name}(nn.Module):\n  def __init__(self):\n    super().__init__(); {layers}\n  def forward(self, x): return {answer}\n"


def problem(layers, answer, more=""):
    inputs = "def get_inputs(): return [torch.rand(6, 16)]\ndef get_init_inputs(): return []\n"
    return model("Model", layers, answer) + inputs + more


new = functools.partial(model, "ModelNew")
BLOCK = "self.fc = nn.Linear(16, 16); self.norm = nn.LayerNorm(16)"
NORMED = problem(BLOCK, "self.norm(self.fc(x))")
RENAMED = "self.fc = nn.Linear(16, 16); self.g = nn.Parameter(torch.ones(16)); self.b = nn.Parameter(torch.zeros(16))"
BATCH = "self.bn = nn.BatchNorm1d(16)"
FROZEN = problem(BATCH + ".eval()", "self.bn(x)")
FOLDS = (
    BATCH
    + "; self.register_buffer('s', self.bn.weight.data * (self.bn.running_var + 1e-5).rsqrt())"
)
TWO = problem(
    "self.a = nn.Linear(16, 16); self.b = nn.Linear(16, 16)", "self.a(x) * self.b(x).tanh()"
)
WIDE = problem("self.ab = nn.Linear(16, 32)", "self.ab(x)")
SUMMED = problem(
    "self.fc = nn.Linear(16, 8); self.extra = nn.Parameter(torch.randn(8))",
    "self.fc(x) + self.extra",
)
SLOPES = "self.act = nn.PReLU(16)"
TENTHS = problem("self.g = nn.Parameter(torch.full((16,), 0.1))", "x * self.g")
# name: (the problem; the solution; part of the reason, or None if the solution is right)
CASES = {
    "itself": (NORMED, "class ModelNew(Model): pass", None),
    "ignores_affine": (NORMED, new(BLOCK, "F.layer_norm(self.fc(x), (16,))"), "other values in the parameters"),
    "ignores_the_bias": (NORMED, new(BLOCK, "F.layer_norm(self.fc(x), (16,), self.norm.weight)"), "other values in the parameters"),
    "spoils_a_weight": (NORMED, new(BLOCK + "; self.norm.weight.data.zero_()", "self.norm(self.fc(x))"), "first call"),
    "renamed": (NORMED, new(RENAMED, "F.layer_norm(self.fc(x), (16,), self.g, self.b)"), None),
    "renamed_and_ignored": (NORMED, new(RENAMED, "F.layer_norm(self.fc(x), (16,), self.g)"), "other values in the parameters"),
    "holds_none": (NORMED, new("self.fc = nn.Linear(16, 16)", "F.layer_norm(self.fc(x), (16,))"), None),
    "folds_as_it_is_built": (FROZEN, new(FOLDS, "(x - self.bn.running_mean) * self.s + self.bn.bias"), None),
    "ignores_the_running_mean": (FROZEN, new(FOLDS, "x * self.s + self.bn.bias"), "other values in the parameters"),
    "keeps_no_statistics": (problem(BATCH, "self.bn(x)"), new(BATCH, "F.batch_norm(x, None, None, self.bn.weight, self.bn.bias, True)"), None),
    "keeps_statistics": (problem(BATCH, "self.bn(x)"), "class ModelNew(Model): pass", None),
    "one_slope_for_all": (problem(SLOPES, "self.act(x - 0.5)"), new(SLOPES, "F.prelu(x - 0.5, self.act.weight[:1])"), "other values in the parameters"),
    "a_slope_for_each": (problem(SLOPES, "self.act(x - 0.5)"), new(SLOPES, "(x - 0.5).maximum((x - 0.5) * self.act.weight)"), None),
    "scales_its_ones": (TENTHS, new("self.g = nn.Parameter(torch.ones(16)); self.g.data.mul_(0.1)", "x * self.g"), None),
    "joined": (TWO, new("self.ab = nn.Linear(16, 32)", "self.ab(x)[:, :16] * self.ab(x)[:, 16:].tanh()"), None),
    "split": (WIDE, new("self.a = nn.Linear(16, 16); self.b = nn.Linear(16, 16)", "torch.cat([self.a(x), self.b(x)], 1)"), None),
    "transposed": (WIDE, new("self.b = nn.Parameter(torch.zeros(32)); self.w = nn.Parameter(torch.randn(16, 32))", "x @ self.w + self.b"), None),
    "stacked": (TWO, new("self.w = nn.Parameter(torch.randn(2, 16, 16)); self.c = nn.Parameter(torch.randn(2, 16))", "F.linear(x, self.w[0], self.c[0]) * F.linear(x, self.w[1], self.c[1]).tanh()"), None),
    "cloned_layers": (problem("import copy; self.norm = copy.deepcopy(nn.LayerNorm(16))", "self.norm(x)"), new("self.norm = nn.LayerNorm(16)", "self.norm(x)"), None),
    "sums_two_biases": (SUMMED, new("fc = nn.Linear(16, 8); self.w = fc.weight; self.b = nn.Parameter(fc.bias + torch.randn(8))", "F.linear(x, self.w, self.b)"), None),
    "unmatched": (WIDE, new("self.w = nn.Parameter(torch.randn(17, 32))", "x @ self.w[:16] + self.w[16]"), '"ab.weight" and "ab.bias" could not be matched'),
    "plain_attribute": (WIDE, new("fc = nn.Linear(16, 32); self.w, self.b = fc.weight.detach(), fc.bias.detach()", "F.linear(x, self.w, self.b)"), None),
    "dropout": (problem(BLOCK + "; self.drop = nn.Dropout()", "self.drop(self.norm(self.fc(x)))"), new("self.w = nn.Parameter(torch.randn(16, 16)); self.c = nn.Parameter(torch.randn(16)); self.norm = nn.LayerNorm(16)", "F.dropout(self.norm(F.linear(x, self.w, self.c)))"), None),
    "copies": (problem("", "x.abs()"), new("", "x * 1"), '"input0" moved far below zero'),
    "copies_as_declared": (problem("", "x.abs()", 'AS_GIVEN = ["x"]'), new("", "x * 1"), None),
}  # fmt: skip


@functools.cache
def results(device):
    return check_files({name: case[:2] for name, case in CASES.items()}, device, seed=5)


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(device, name):
    words, reason = CASES[name][2], results(device)[name].reason
    assert reason is None if words is None else words in reason


def test_a_pass_says_which_parameters_and_buffers_were_not_tested(device):
    found = results(device)
    for name in ("itself", "renamed", "folds_as_it_is_built", "dropout", "scales_its_ones"):
        assert ("parameters" in found[name].variants, found[name].untested) == (True, ()), name
    assert "what it writes to the buffers" in found["keeps_statistics"].untested[0]
    assert "parameters" not in found["holds_none"].variants
    assert '"norm.weight" and "norm.bias" could not be varied' in found["holds_none"].untested[0]
    assert found["keeps_no_statistics"].untested == (
        'only the reference updates the buffers "bn.running_mean" and "bn.running_var"',
    )


def test_a_solutions_file_without_its_class_gets_a_verdict(tmp_path, caplog):
    source = "import torch, torch.nn as nn\n"
    misnamed = source + model("Faster", "", "x.abs()")
    files = {
        "3_Abs.py": source + problem("", "x.abs()"),
        "3_Abs_mine.py": misnamed,
        "runs/level_1_problem_3_sample_0_kernel.py": "",
        "attempt.py": misnamed,
        "notes.py": "LEVEL = 1",
    }
    found = evaluate(kg.TraceSet.from_path(write(tmp_path, files)))
    assert found.keys() == {"3_Abs_mine", "level_1_problem_3_sample_0_kernel"}
    for (evaluation,) in found.values():
        assert evaluation.status == "COMPILE_ERROR"
        assert "defines no class ModelNew" in evaluation.kernelgauge.reason
    assert "attempt.py: is no problem, and has no ModelNew" in caplog.text
    assert "notes.py" not in caplog.text


def test_a_problem_that_no_solution_could_pass_is_refused_with_its_remedy():
    nested = problem("", "x[0] * x[1]").replace(
        "[torch.rand(6, 16)]", "[torch.rand(2), [torch.rand(6)] * 2]"
    )
    problems = {
        "lazy": problem("self.fc = nn.LazyLinear(4)", "self.fc(x)"),
        "nested": nested.replace("(self, x)", "(self, n, x)"),
    }
    found = check_files({name: (p, "class ModelNew(Model): pass") for name, p in problems.items()})
    assert "give it its sizes" in found["lazy"] and "give each by itself" in found["nested"]


def test_a_long_recurrent_problem_is_sized_without_running_each_step():
    source = problem("self.gru = nn.GRU(16, 8)", "self.gru(x)[0]").replace("(6,", "(1_000_000,")
    found = sized([definition_from("long", "import torch\nfrom torch import nn\n" + source)], 1)["long"]  # fmt: skip
    assert found.get_output_shapes({}) == [[1_000_000, 8]]


def test_loading_a_solution_imports_no_sympy(device):
    """It takes seconds, and torch.randn on the meta device would import it."""
    drawing = problem("", "x.abs()").replace("torch.rand(", "torch.randn(")
    solution = new("", "x.abs() * ('sympy' not in sys.modules)")
    found = check_files({"a": (drawing, "import sys\n" + solution)}, device)
    assert found["a"].reason is None


@pytest.mark.parametrize(("cast", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_a_cast_reaches_both_models_and_the_inputs_and_keeps_its_results_apart(
    tmp_path, device, cast, dtype, capsys
):
    needs_cast = f"""
class ModelNew(Model):
    def forward(self, x, order, classes):
        assert x.dtype == self.first.weight.dtype == torch.{dtype} and classes.dtype == torch.int64
        return super().forward(x, order, classes)
"""
    files = {"1_Layers.py": MODEL, "1_Layers_cast.py": needs_cast}
    write(tmp_path, files | {"1_Layers_wrong.py": MODEL_NEW.replace(".relu()", "")})
    flags = ["run", str(tmp_path), "--device", device]
    assert main([*flags, "--cast", cast]) == main([*flags, "--resume"]) == 0
    main(["validate", str(tmp_path), "--disable-gpu", "--outputs", "stdout"])
    printed = capsys.readouterr().out
    assert f"get_inputs,{cast}" in printed and "not here" not in printed
    opened = kg.TraceSet.from_path(tmp_path)
    results = results_of(opened.traces["1_Layers"], opened.definitions["1_Layers"], (), opened.workloads["1_Layers"])  # fmt: skip
    assert {(r.solution, r.case.uuid): r.status for r in results} == {
        ("1_Layers_cast", f"get_inputs,{cast}"): "PASSED",
        ("1_Layers_wrong", f"get_inputs,{cast}"): "INCORRECT_NUMERICAL",
        ("1_Layers_cast", "get_inputs"): "RUNTIME_ERROR",
        ("1_Layers_wrong", "get_inputs"): "INCORRECT_NUMERICAL",
    }
