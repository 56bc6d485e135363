"""The page, in headless Chromium."""

import re
import shutil

import pytest
from making import definition, result, solution
from ranked import BASE, FAST, RESULTS, SOLUTIONS, stored, timed

import kernelgauge as kg
from kernelgauge.errors import UnavailableError
from kernelgauge.report import html
from kernelgauge.report.boards import Choices, boards_of

# Markup, a template of plotly's, one of Python's, and the end of a script and of a comment.
ATTACK = '<b>x</b><a href="#x">y</a>%{x}$data&lt;</script><img src=x onerror="window.hit=1"><!--'


def write(dataset, folder, title="mine"):
    html.write_page(folder / "page.html", title, dataset, boards_of(dataset, Choices()))
    return folder / "page.html"


@pytest.fixture(scope="module")
def visit():
    """Opens a page offline. No error and no request may come of it, or of what a test does."""
    playwright = pytest.importorskip("playwright.sync_api")
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if browser is None:
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch(
            executable_path=browser, args=["--disable-gpu"]
        ).new_context(offline=True)
        context.set_default_timeout(120_000)

        def open_page(path):
            page = context.new_page()
            page.faults = []
            page.on("pageerror", lambda error: page.faults.append(error))
            page.on("console", lambda message: page.faults.append(message.text))
            page.on(
                "request",
                lambda sent: (
                    sent.url.partition("#")[0] == path.as_uri() or page.faults.append(sent)
                ),
            )
            page.goto(path.as_uri())
            page.wait_for_function(
                "() => !document.getElementById('totals').textContent.startsWith('Loading')"
            )
            assert page.faults == []
            page.wait_for_selector("body[data-ready]")
            return page

        yield open_page


@pytest.fixture(scope="module")
def opened(visit, tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    crowd = [solution(f"def run(x): return {n}", f"crowd{n}", author=f"team{n}") for n in range(20)]
    others = [timed(each, 1 + n, hardware="Big chip") for n, each in enumerate(crowd)]
    others += [
        result("base", 2, hardware="Old chip"),
        result("fast", status="TIMEOUT", hardware="Broken chip"),
    ]
    return visit(
        write(kg.TraceSet.from_path(stored(root, RESULTS + others, SOLUTIONS + crowd)), root)
    )


@pytest.fixture
def page(opened):
    opened.select_option("#board", label="Chip (cupti clock, cold cache)")
    opened.select_option("#kind", "solutions")
    opened.fill("#filter", "")
    yield opened
    assert opened.faults == []


def cells(page, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f"#{table} tbody tr", script)


def lines(page, chart):
    return {
        line["name"]: line for line in page.eval_on_selector(f"#{chart}", "chart => chart.data")
    }


def test_the_leaderboard_sorts_and_filters(page):
    def names():
        return [row[1] for row in cells(page, "ranking")]

    first = " ".join(cells(page, "ranking")[0]).replace("\N{MULTIPLICATION SIGN}", "x")
    assert first == "double fast ann 3/3 1 2.17x 0.68 2.62x 40% 1"
    page.click("#ranking button[name=solution]")
    assert names() == ["base", "broken", "fast", "slow"]
    page.click("#ranking button[name=score]")
    assert names() == ["fast", "base", "slow", "broken"]
    page.keyboard.press("Enter")
    assert names() == ["broken", "slow", "base", "fast"]
    page.check("#only-right")
    assert names() == ["slow", "base", "fast"]
    page.uncheck("#only-right")
    page.fill("#filter", "ANN sl")
    assert (names(), list(lines(page, "curves"))) == (["slow"], ["ann"])
    page.fill("#filter", "")
    page.select_option("#kind", "authors")
    assert [row[0] for row in cells(page, "ranking")] == ["bob", "ann", "baseline"]
    page.click("#ranking button[name=author]")


def test_the_charts_show_the_results(page):
    latency = lines(page, "latency")
    assert (latency["fast"]["x"], latency["fast"]["y"]) == ([1, 2, 3], [1, 16, 6])
    assert latency["fast"]["error_y"]["array"] == pytest.approx([0.001, 0.016, 0.006])
    assert latency["fast"]["marker"]["symbol"] == ["circle", "circle-open", "circle"]
    assert (latency["speed of light"]["y"], latency["reference"]["y"]) == ([1, 2, 3], [12] * 3)
    roofline = lines(page, "roofline")
    assert (roofline["fast"]["x"], roofline["fast"]["y"]) == ([0.125] * 3, [64e3, 8e3, 32e3])
    assert roofline["speed of light"]["y"][1:] == [1e6, 1e6]
    assert page.locator("#latency .errorbar").count() == 9
    for kind, shares in (("fast", [0.75, 0.25]), ("win", [1, 0.3333])):
        page.select_option("#curve", kind)
        curve = lines(page, "curves")["ann"]
        assert [curve["y"][curve["x"].index(p)] for p in (1, 2)] == shares


def test_winners_rejections_and_sources(page):
    winners = [(row[0], row[1], row[-1]) for row in cells(page, "winners")]
    assert winners[1:] == [
        ("rows=2", "slow", "too close to tell"),
        ("rows=3", "broken", "rejected on another workload"),
    ]
    assert cells(page, "rejections") == [
        ["broken", "rows=1", "RUNTIME_ERROR", "first call: it raised"]
    ]
    page.click("#ranking button:text-is('base')")
    assert page.text_content("#source pre") == BASE.sources[0].content
    page.click("#winners button:text-is('fast')")
    assert page.text_content("#source pre") == FAST.sources[0].content
    page.select_option("#solution", label="(the reference)")
    assert "x * 2" in page.text_content("#source pre")


def test_many_solutions_are_paged_and_any_can_be_drawn(page):
    page.select_option("#board", label="Big chip (cupti clock, cold cache)")
    first = cells(page, "ranking")
    page.click("#ranking button[name=Next]")
    assert (len(first), len({row[1] for row in first + cells(page, "ranking")})) == (15, 20)
    assert list(lines(page, "latency")) == [*(f"crowd{n}" for n in range(8)), "reference"]
    page.select_option("#solution", label="crowd19")
    assert "crowd19" in lines(page, "latency")


def test_what_is_not_known_is_said(page):
    page.select_option("#board", label="Old chip (clock and cache not recorded)")
    page.wait_for_selector("#roofline :text('is not known')")
    assert lines(page, "latency")["base"]["y"] == [2]
    page.select_option("#board", label="Broken chip (clock and cache not recorded)")
    page.wait_for_selector("#latency :text('No solution has passed')")


def test_the_theme_follows_the_system_and_the_button(page):
    def wait_for(color):
        page.wait_for_function(
            f"() => document.querySelector('#latency .main-svg').style.background === '{color}'"
        )
        assert (
            page.eval_on_selector("section", "card => getComputedStyle(card).backgroundColor")
            == color
        )

    page.emulate_media(color_scheme="dark")
    wait_for("rgb(25, 29, 37)")
    page.click("#theme")
    wait_for("rgb(255, 255, 255)")


def hostile():
    """Every string that a dataset can choose is an attack, or a name that objects have."""

    def text(field):
        return f"{field}{ATTACK}"

    tensor = {"shape": [text("axis")], "dtype": "float32", "description": text("tensor")}
    hostile = kg.Definition(
        name=text("definition"), op_type=text("op"), description=text("about"), tags=[text("tag")],
        axes={text("axis"): kg.AxisVar()}, inputs={text("in"): tensor}, outputs={text("out"): tensor},
        reference=f"def run(x): return x  # {text('reference')}",
    )  # fmt: skip
    solutions = [
        solution(name=name, of=hostile.name, author=author, files={text("path"): text("source")})
        for name, author in ((text("solution"), text("author")), ("<b>x</b>%{x}&lt;", "__proto__"), ("__proto__", "<i>y</i>"))
    ]  # fmt: skip
    solutions[0] = solutions[0].model_copy(update={"description": text("purpose")})
    limit = {"peak_dtype": text("dtype"), "note": text("note"), "flops": 0}
    results = [timed(solutions[0], None, 1, of=hostile, reason=text("reason"), log=text("log"))]
    results += [timed(s, 3 - n / 2, rows, of=hostile, limit_ms=1, limit=limit) for n, s in enumerate(solutions) for rows in (2, 3)]  # fmt: skip
    for trace in results:
        rows, trace.evaluation.environment.hardware = trace.workload.axes["rows"], text("hardware")
        trace.workload = kg.Workload(uuid=text(rows), axes={text("axis"): rows, "__proto__": 0})
    return kg.TraceSet(
        None, {hostile.name: hostile}, {hostile.name: solutions}, {}, {hostile.name: results}
    )


def test_hostile_strings_stay_text(visit, tmp_path):
    path = write(hostile(), tmp_path, f"title{ATTACK}")
    assert "window.hit" not in path.read_text()
    page, seen = visit(path), ""
    for control in ("kind", "axis", "solution"):
        for place in range(page.locator(f"#{control} option").count()):
            page.select_option(f"#{control}", index=place)
            assert page.locator("body :is(a[href='#x'], b, i, img), tspan[style]").count() == 0
            seen += page.text_content("header") + page.text_content("main")
    fields = "title hardware definition about reference axis solution author purpose path source reason log dtype"
    assert set(re.findall(rf"({fields.replace(' ', '|')}){re.escape(ATTACK)}", seen)) == set(
        fields.split()
    )
    assert "<b>x</b>%{x}&lt;" in page.locator("#latency .legendtext").all_text_contents()
    assert {"<i>y</i>", "__proto__"} < set(page.locator("#curves .legendtext").all_text_contents())
    page.evaluate(
        "Plotly.Fx.hover('latency', [0, 1, 2].map(curveNumber => ({curveNumber, pointNumber: 0})))"
    )
    assert any(
        "<b>x</b>%{x}&lt;" in label
        for label in page.locator("#latency .hovertext").all_text_contents()
    )
    assert (page.title(), page.evaluate("window.hit"), page.faults) == (
        f"title{ATTACK} · Kernelgauge",
        None,
        [],
    )
    # Should markup ever get in, the page's policy still runs none of it.
    page.evaluate("markup => document.body.insertAdjacentHTML('beforeend', markup)", ATTACK)
    page.wait_for_function("() => document.querySelector('body > img').complete")
    assert page.evaluate("window.hit") is None


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(html, "find_spec", lambda name: None)
    with pytest.raises(UnavailableError, match="pip install"):
        write(hostile(), tmp_path)


LONG = "gqa_paged_prefill_causal_h32_kv{}_d128_ps1"


@pytest.fixture
def two(visit, tmp_path):
    """Two definitions without a baseline, whose names differ near their ends."""
    dataset, hard = kg.TraceSet(), {"variants": ["small", "tail"], "ownership": {"share": 0, "parts": {}}}  # fmt: skip
    for task in (definition(name=LONG.format(heads)) for heads in (4, 8)):
        right, wrong = (solution(f"def run(x): return {n}", f"{n}_{task.name}", task.name, author="ann") for n in ("right", "wrong"))  # fmt: skip
        dataset.definitions[task.name], dataset.solutions[task.name] = task, [right, wrong]
        results = [timed(right, rows, rows, of=task, **hard) for rows in (1, 64)]
        dataset.traces[task.name] = [*results, timed(wrong, of=task, reason=f"{task.name} is off")]
    page = visit(write(dataset, tmp_path))
    yield page
    assert page.faults == []


def chosen(page):
    return [page.locator(f"#{name} option:checked").text_content() for name in ("definition", "solution", "kind")]  # fmt: skip


def test_the_view_survives_a_reload_and_follows_back(two):
    first = chosen(two)
    two.click(f"#ranking button:text-is('wrong_{LONG.format(8)}')")
    two.select_option("#kind", "authors")
    two.fill("#filter", "a&n=n")
    two.reload()
    two.wait_for_selector("body[data-ready]")
    assert chosen(two) == [LONG.format(8), f"wrong_{LONG.format(8)}", "Authors"]
    assert two.input_value("#filter") == "a&n=n"
    two.go_back()
    two.go_back()
    two.wait_for_function("() => document.getElementById('solution').value === '0'")
    assert chosen(two) == first


def test_a_tables_order_survives_a_reload(two):
    before = cells(two, "ranking")
    for _ in range(2):
        two.click("#ranking th button[name=solution]")
    ordered = cells(two, "ranking")
    two.reload()
    two.wait_for_selector("body[data-ready]")
    assert cells(two, "ranking") == ordered != before


def test_filters_and_words_do_not_mislead(two):
    two.fill("#rejection-filter", "absent")
    assert two.text_content("#rejections") == "None of the 1 rejection matches."
    two.click(f"#ranking button:text-is('wrong_{LONG.format(8)}')")
    assert len(cells(two, "rejections")) == 1
    assert f"RUNTIME_ERROR, {LONG.format(8)} is off" in two.text_content("#source")
    assert "against its fastest solution" in two.text_content("#about")
    assert cells(two, "winners")[0][-2:] == ["0%", "2"]
    two.select_option("#kind", "authors")
    two.check("#only-right")
    assert cells(two, "ranking") == []


def test_it_can_be_read_wide_narrow_and_zoomed(two):
    two.set_viewport_size({"width": 1440, "height": 900})
    is_cut = "links => links.some(link => link.scrollWidth > link.clientWidth)"
    assert not two.eval_on_selector_all("#ranking button.link", is_cut)
    two.eval_on_selector("#definition option", "option => option.text = 'm'.repeat(60)")
    assert two.locator("#definition").bounding_box()["width"] > 700
    two.set_viewport_size({"width": 500, "height": 900})
    reason = two.locator("#rejections td.words").bounding_box()
    assert reason["width"] > 400 and reason["x"] + reason["width"] < 500
    two.evaluate("Plotly.relayout('latency', {'xaxis.range': [1, 1.1], 'yaxis.range': [1.1, 1.2]})")
    two.wait_for_function("() => document.querySelectorAll('#latency .xtick, #latency .ytick').length >= 4")  # fmt: skip
    two.evaluate("plot('latency', [{x: [0, 29], y: [1, 2]}], namedAxis([...'abcdefghijklmnopqrstuvwxyz']), {})")  # fmt: skip
    two.evaluate("Plotly.relayout('latency', {'xaxis.range': [0.5, 3.5]})")
    two.wait_for_function("() => [...document.querySelectorAll('#latency .xtick')].map(t => t.textContent).join('') === 'bcd'")  # fmt: skip
