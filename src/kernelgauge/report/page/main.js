// Unpacks the data, and connects the controls to the leaderboard, the curves and the definition.

const SCORES = [
  numbers("passed", "Passed", (passed, row) => element("span", { className: passed < row.workloads ? "bad" : "" }, `${passed}/${row.workloads}`)),
  numbers("fastest", "Wins", count, "Workloads on which it is the fastest"),
  { ...numbers("score", "Score", times, "The mean speedup over the baseline, and 0 after any rejection"), optional: true },
  { ...numbers("sol_score", "SOL", (score) => score.toFixed(2), "0.5 at the baseline's time, 1 at the speed of light"), optional: true },
  { ...numbers("speedup", "vs ref.", times, "The geometric mean of the speedups over the reference"), optional: true },
  { ...numbers("limit_share", "Of limit", meter, "The geometric mean of the shares of the speed of light"), optional: true },
  { ...numbers("ungated", "Ungated", (value) => (value ? count(value) : ""), "Times that include the gaps between launches"), optional: true },
];

class Page {
  constructor(data) {
    this.data = data;
    this.ranking = new Table(byId("ranking"), 15, "Nothing matches.");
    this.definition = new DefinitionView(data);
    document.title = `${data.title} · Kernelgauge`;
    byId("title").textContent = data.title;
    byId("release").textContent = `Written by Kernelgauge ${data.release}. Charts by plotly.js.`;
    setOptions(byId("board"), data.boards.map(({ name }) => name));
    byId("board").onchange = () => this.showBoard();
    byId("definition").onchange = () => this.showDefinition();
    byId("curve").onchange = () => this.drawCurves();
    for (const id of ["kind", "filter", "only-right"]) byId(id).oninput = () => this.rank();
    // These come after the controls' own handlers. Typing makes no entry for each letter.
    addEventListener("input", ({ target }) => target.type === "search" && remember(false));
    addEventListener("change", ({ target }) => target.type === "search" || remember(true));
    addEventListener("click", ({ target }) => target.matches("button.link") && remember(true));
    addEventListener("popstate", () => this.restore());
  }

  async restore() {
    for (const [id, otherwise] of [["board", 0], ["kind", "solutions"], ["curve", "fast"], ["filter"], ["only-right"]]) recall(id, otherwise);
    for (const id of ["ranking", "winners", "rejections"]) byId(id).dataset.order = remembered(id) ?? "";
    this.definition.contest = null;
    this.listDefinitions();
    recall("definition", byId("definition").value);
    await Promise.all([this.rank(), this.showDefinition()]);
    for (const id of ["solution", "axis"]) recall(id, 0);
    recall("rejection-filter");
    this.definition.listRejections();
    await this.definition.choose(this.definition.names[byId("solution").value]);
  }

  get board() {
    return this.data.boards[byId("board").value];
  }

  showBoard() {
    this.listDefinitions();
    return Promise.all([this.rank(), this.showDefinition()]);
  }

  listDefinitions() {
    const { contests, solutions } = this.board;
    const sum = (key) => solutions.reduce((total, row) => total + row[key], 0);
    const others = this.data.boards.length - 1;
    byId("totals").textContent =
      `${counted(solutions.length, "solution")} of ${counted(contests.length, "definition")}: ` +
      `${counted(sum("passed"), "result")} passed, ${count(sum("workloads") - sum("passed"))} rejected.` +
      (others ? ` Not shown: results under ${counted(others, "other condition")}.` : "");
    const results = (contest) => contest.passes.length + contest.rejections.length;
    const first =
      contests.find(({ definition }) => definition === this.definition.contest?.definition) ??
      contests.reduce((a, b) => (results(b) > results(a) ? b : a));
    setOptions(byId("definition"), contests.map(({ definition }) => definition), contests.indexOf(first));
  }

  showDefinition(solution) {
    const contest = this.board.contests[byId("definition").value];
    const rows = this.board.solutions.filter((row) => row.definition === contest.definition);
    return this.definition.show(contest, rows.map((row) => row.solution), solution);
  }

  open(row, solution, part) {
    byId("definition").value = this.board.contests.findIndex((contest) => contest.definition === row.definition);
    this.showDefinition(solution);
    byId(part).scrollIntoView();
  }

  matching(kind) {
    const matches = matcher(byId("filter").value);
    const rejected = new Set(this.board.solutions.filter((row) => row.passed < row.workloads).map((row) => row.author));
    const isRight = (row) => !byId("only-right").checked || (kind === "authors" ? !rejected.has(row.author) : row.passed === row.workloads);
    return this.board[kind].filter((row) => isRight(row) && matches(row.solution, row.definition, row.author));
  }

  rank() {
    const kind = byId("kind").value;
    const names =
      kind === "authors"
        ? [{ key: "author", title: "Author" }, numbers("definitions", "Definitions", count), numbers("solutions", "Solutions", count)]
        : [
            { key: "definition", title: "Definition", show: (name, row) => link(name, () => this.open(row, undefined, "contest")) },
            { key: "solution", title: "Solution", show: (name, row) => link(name, () => this.open(row, name, "source-section")) },
            { key: "author", title: "Author" },
          ];
    const shares = kind === "authors" ? ["fast_1", "win@1"].map((key) => numbers(key, key, percent)) : [];
    this.ranking.show([...names, ...SCORES, ...shares], this.matching(kind));
    return this.drawCurves();
  }

  // Of the authors who have a row on the leaderboard.
  drawCurves() {
    const listed = new Set(this.matching(byId("kind").value).map((row) => row.author));
    return drawCurves(this.data.curve, this.board.authors.filter((row) => listed.has(row.author)), byId("curve").value);
  }

  redraw() {
    return Promise.all([this.drawCurves(), this.definition.draw()]);
  }
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
}

function unpacked(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function start() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  setTheme(prefersDark.matches);
  const page = new Page(await unpacked(byId("data").textContent));
  const retheme = (isDark) => {
    setTheme(isDark);
    page.redraw();
  };
  prefersDark.onchange = () => retheme(prefersDark.matches);
  byId("theme").onclick = () => retheme(document.documentElement.dataset.theme !== "dark");
  document.querySelector("main").hidden = false;
  await page.restore();
  document.body.dataset.ready = "";
}

start().catch((error) => {
  byId("totals").textContent = `The page could not be shown (${error}). Write it again, or use a newer browser.`;
  throw error;
});
