"""The magics in a real kernel, which has no framework imported."""

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernelgauge.errors import InputError
from kernelgauge.formats import Estimate, KernelTime, Measurement
from kernelgauge.notebook.html_output import measurement_html
from kernelgauge.notebook.magics import parse_line


@dataclass
class Cell:
    text: str = ""
    html: str = ""
    error: str = ""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    manager = pytest.importorskip("jupyter_client").KernelManager(transport="ipc")
    folder = tmp_path_factory.mktemp("kernel")
    manager.ip, manager.connection_file = str(folder / "k"), str(folder / "kernel.json")
    manager.kernel_spec.argv[0] = sys.executable
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.setenv("JAX_PLATFORMS", "cpu")  # on a GPU it would take most of the memory
        manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(code):
        cell = Cell()

        def receive(message):
            content = message["content"]
            cell.text += content.get("text", "") + content.get("data", {}).get("text/plain", "")
            cell.html += content.get("data", {}).get("text/html", "")
            cell.error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content.get("traceback", [])))

        client.execute_interactive(code, output_hook=receive, timeout=120)
        return cell

    try:
        client.wait_for_ready(timeout=120)
        assert run("%load_ext kernelgauge\nimport sys, time") == Cell()
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_output_has_plain_labels_and_the_samples(run):
    cell = run("%gpu_timeit -n 7 -w 1 sum(range(100))")
    assert re.match(r"device  no GPU work\nhost    .*\nlimited by the host; 7 samples", cell.text)
    assert cell.html.count("<circle") == 7
    assert run("{'torch', 'cupy', 'jax'} & set(sys.modules)").text == "set()"


@pytest.mark.parametrize(
    ("flags", "calls"),
    [("-n 5 -w 2", 7), ("--n-repeat=30 --n-warmup 0", 30), ("-n1", 11), ("-n $three -qw0", 3)],
)
def test_the_counts_are_exact(run, flags, calls):
    cell = run(f"made, three = [], 3\n%gpu_timeit -q {flags} made.append(1)\nlen(made)")
    assert cell == Cell(str(calls))


def test_a_duration_cuts_a_count_short(run):
    code = "m = %gpu_timeit -oq -n 1000 -w 0 --max-duration 0.02 time.sleep(0.005)"
    assert run(f"{code}\n1 <= len(m.host.samples_ms) <= 4 and m.host_ms >= 5").text == "True"


def test_statements_see_local_names_and_leave_the_users_alone(run):
    code = """
x = 1
def timed(items):
    factor = 3
    %gpu_timeit -q -n 2 -w 0 x += 1; items.extend([factor * x for _ in "{x}"[:1]])
    return items
timed([]), x"""
    assert run(code) == Cell("([6, 9], 1)")


def test_a_cells_first_line_is_untimed_setup_and_its_body_is_compiled_once(run):
    run("codes = []")
    body = "for _ in range(1):\n    codes.append(sys._getframe().f_code)"
    run(f"%%gpu_timeit -oq -n 3 -w 1 codes.append(0); time.sleep(0.3)\n{body}")
    found = run("len(codes), len(set(map(id, codes[1:]))), max(_.host.samples_ms) < 300")
    assert found.text == "(5, 1, True)"


def test_compare_takes_a_statement_per_line(run):
    lines = "time.sleep(t)\n\n# no statement\ny = 1 < 2\ntime.sleep(8 * t)\ntime.sleep(t)"
    cell = run(f"%%gpu_compare -o -n 16 -w 1 t = 0.002\n{lines}")
    assert "<code>y = 1 &lt; 2</code>" in cell.html and "baseline" in cell.text
    assert run("list(_.verdicts.values())[:2], len(_.measurements)").text == "(['faster', 'slower'], 4)"  # fmt: skip


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%gpu_timeit -n 5", "nothing to time"),
        ("%gpu_timeit --cache hot pass", "choose one of cold, warm"),
        ("%gpu_timeit --clock cupti pass", "times a GPU, and none is in use"),
        ("%%gpu_compare\npass", "two or more statements"),
        ("%%gpu_compare\nif x:\n  pass", "can't read 'if x:'"),
        ("%gpu_timeit f() -n 3", "flags go before the code"),
    ],
)
def test_mistakes_get_a_line_and_no_traceback(run, code, words):
    cell = run(code)
    assert (words in cell.text, cell.error) == (True, "")


def test_the_codes_own_errors_show_its_source(run):
    assert re.search(r"----> 2 1 / 0.*ZeroDivisionError", run("%%gpu_timeit\npass\n1 / 0").error, re.S)  # fmt: skip


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize("code", ["f(x)", "y = f(x)", "f(x); pass"])
def test_jax_is_waited_for(run, code):
    run("import jax; x = jax.numpy.eye(900); f = jax.jit(lambda x: x @ x @ x)")
    assert run(f"m = %gpu_timeit -qo -n 3 -w 1 {code}\nm.latency_ms > 1").text == "True"


def test_the_manuals_cells_run(run):
    """This and the next tests come last, since they import torch."""
    page = (Path(__file__).parents[2] / "docs/check-a-kernel.md").read_text()
    section = page.split("## In a notebook")[1]
    cells = [run(code) for code in re.findall(r"```py\n(.*?)```", section, re.DOTALL)]
    assert [(cell.error, "limited by" in cell.html) for cell in cells[:2]] == [("", True)] * 2
    assert [(cell.error, "PASSED" in cell.html) for cell in cells[2:]] == [("", True)]


def test_gpu_check_takes_the_notebooks_inputs(run):
    run("def get_inputs(): return [torch.randn(64, 512)]")
    cell = run("%%gpu_check torch.neg, timeout=60\ndef minus(x): return -x")
    assert (cell.error, "PASSED" in cell.html) == ("", True)


def test_gpu_check_takes_the_cells_function(run, tmp_path):
    (path := tmp_path / "ref.py").write_text("import torch\ndef run(x): return -x\ndef get_inputs(): return [torch.rand(9)]")  # fmt: skip
    cell = run(f"%%gpu_check -qo {path}, timeout=60\ndef _minus(x): return -x\ndef mine(x): return _minus(x)")  # fmt: skip
    assert cell.text.count("PASSED") == 1 and run("_.passed, mine(3)").text == "(True, -3)"
    cell = run(f"%%gpu_check {path}\nclass Minus(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x): return -x")  # fmt: skip
    assert "Minus" in cell.text and "1 passed" in cell.text
    cell = run("%%gpu_check torch.neg, inputs=lambda: [torch.rand(9)]\ndef run(x):\n    return x.nope('<b>')")  # fmt: skip
    assert "cell.py:2: AttributeError" in cell.text and "nope(&#x27;&lt;b&gt;" in cell.html
    for code, words in (
        ("%%gpu_check\ndef run(x): pass", "name one reference"),
        ("%%gpu_check torch.neg --atol 1\ndef run(x): pass", "can't read"),
        ("%%gpu_check torch.neg\ny = 1", 'the cell does not define "run"'),
    ):
        assert words in run(code).text


def test_the_readmes_first_example_runs(run):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = re.search(r"```\w*\n(.*?)```", readme, re.DOTALL)[1]
    assert "kernelgauge.check(" in example
    cell = run(example)
    assert (cell.error, "1 passed, 0 rejected" in cell.text) == ("", True)
    assert "PASSED" in run("verdict").html
    naive = "def naive(x): return x.exp() / x.exp().sum(-1, keepdim=True)"
    cell = run(f"%%gpu_check reference, inputs=lambda: [torch.randn(64, 4096)]\n{naive}")
    assert "rejected naive (get_inputs): hard inputs" in cell.text


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("-x", "-x"),
        ("-q -n  4 -weights", "-weights"),
        ("-o -- -n", "-n"),
        ("""f('-n  3', "$HOME", {k})""", """f('-n  3', "$HOME", {k})"""),
    ],
)
def test_code_is_kept_to_the_letter(line, code):
    assert parse_line(line, 1).code == code


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-n 0 f()", "--n-repeat takes a whole number from 1, not 0"),
        ("-w -1 f()", "from 0, not -1"),
        ("-n f()", "not f"),
        ("--max-duration nan f()", "seconds above zero"),
        ("--repeat 3 f()", "--repeat is not a flag"),
        ("-r 3 f()", "-r is not a flag"),
        ("-n", "-n needs a value"),
    ],
)
def test_bad_flags(line, words):
    with pytest.raises(InputError, match=words):
        parse_line(line, 1)


def test_kernels_are_shown_and_their_names_stay_text():
    times = Estimate(median_ms=1, low_ms=1, high_ms=1, samples_ms=(1,) * 999)
    name = "copy<float, 4>(<script>&"
    kernel = KernelTime(name=name, launches=2, total_ms=0.5)
    found = Measurement(device=times, host=times, kernels=[kernel], clock="cupti", cache="cold", gated=True)  # fmt: skip
    page = ElementTree.fromstring(f"<p>{measurement_html(found)}</p>")
    assert [code.text for code in page.iter("code")] == [name]
    assert len(list(page.iter("svg"))) == 2
