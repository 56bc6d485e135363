// The lower part of the page: one definition's charts, winners, rejections and sources.

const ABOVE_THE_LIMIT = "It can pass 100%, as when a kernel's last writes end in the L2 cache";

class DefinitionView {
  constructor(data) {
    this.texts = data.texts;
    this.solutions = new Map(data.solutions.map((solution) => [solution.name, solution]));
    this.definitions = new Map(data.definitions.map((definition) => [definition.name, definition]));
    this.winners = new Table(byId("winners"), 25, "");
    this.rejections = new Table(byId("rejections"), 15, "None.");
    byId("axis").onchange = () => this.draw();
    byId("rejection-filter").oninput = () => this.listRejections();
    byId("solution").onchange = () => this.choose(this.names[byId("solution").value]);
  }

  // `names` are the definition's solutions, the best first.
  show(contest, names, chosen = names[0]) {
    if (contest !== this.contest) byId("rejection-filter").value = "";
    Object.assign(this, { contest, names, sizes: measuresOfSize(contest.cases) });
    this.passes = new Map();
    for (const [place, name, ns, lowNs, highNs, ungated] of contest.passes) {
      const [ms, low, high] = [ns, lowNs || ns, highNs || ns].map((value) => Math.max(1, value) / 1e6);
      if (!this.passes.has(this.texts[name])) this.passes.set(this.texts[name], []);
      this.passes.get(this.texts[name]).push({ workload: contest.cases[place], ms, low, high, ungated });
    }
    const baseline = (contest.baseline ?? contest.is_against_reference)
      ? `The baseline is ${contest.baseline ?? "the reference"}.`
      : "It has no baseline, so win@p is against its fastest solution.";
    byId("about").textContent = `${this.definitions.get(contest.definition)?.description ?? ""} ${baseline}`;
    setOptions(byId("axis"), this.sizes.map(({ name }) => name));
    setOptions(byId("solution"), [...names, "(the reference)"]);
    this.listWinners();
    this.listRejections();
    return this.choose(chosen);
  }

  // Without a name, the reference.
  choose(name) {
    this.chosen = name;
    byId("solution").value = name === undefined ? this.names.length : this.names.indexOf(name);
    const solution = this.solutions.get(name);
    const reference = this.definitions.get(this.contest.definition)?.reference;
    const files = name === undefined ? reference && [["reference", reference]] : solution?.sources;
    const about = solution && `By ${solution.author}, in ${solution.language}. ${solution.description ?? ""}`;
    const rejections = this.rejected().filter((row) => row.solution === name);
    const [first] = rejections;
    const why = first && `Rejected on ${counted(rejections.length, "workload")}. At ${this.contest.cases[first.place].label}: ${first.status}, `;
    byId("source").replaceChildren(
      ...(first ? [element("div", { className: "why" }, element("span", { className: "bad" }, why), explain(first.reason, first))] : []),
      element("p", { className: "quiet" }, files ? about : "The dataset does not have this source."),
      ...(files ?? []).flatMap(([path, content]) => [element("h3", {}, path), element("pre", { tabIndex: 0 }, content)]),
    );
    return this.draw();
  }

  draw() {
    const { contest, names, passes } = this;
    const wanted = [contest.baseline, this.chosen, ...contest.winners.map((row) => row.solution), ...names];
    const drawn = new Set([...new Set(wanted.filter((name) => passes.has(name)))].slice(0, MOST_LINES));
    const lines = names.filter((name) => drawn.has(name)).map((name) => [name, passes.get(name)]);
    const isUngated = lines.some(([, passes]) => passes.some((pass) => pass.ungated));
    byId("drawn").textContent =
      (drawn.size < passes.size ? `${drawn.size} of ${count(passes.size)} solutions: the baseline, the one whose source is shown, and the best. ` : "") +
      (isUngated ? "An open marker is an ungated time, which includes the gaps between launches." : "");
    return Promise.all([drawLatency(lines, contest.cases, this.sizes[byId("axis").value]), drawRoofline(lines, contest.cases)]);
  }

  sourceLink(name) {
    return link(name, () => {
      this.choose(name);
      byId("source-section").scrollIntoView();
    });
  }

  sizeColumn() {
    return { ...numbers("place", "Workload", (place) => this.contest.cases[place].label), className: "name" };
  }

  listWinners() {
    const show = (name) => this.sourceLink(name);
    this.winners.show(
      [
        this.sizeColumn(),
        { key: "solution", title: "Winner", show },
        numbers("latency_ms", "Time", time),
        { ...numbers("baseline_speedup", "vs baseline", times), optional: true },
        { ...numbers("compile_speedup", "vs compile", times, "Over torch.compile of the reference"), optional: true },
        { ...numbers("speedup", "vs reference", times), optional: true },
        { ...numbers("limit_share", "Of limit", meter, ABOVE_THE_LIMIT), optional: true },
        { key: "bound", title: "Bound by", optional: true },
        { ...numbers("backward_ms", "Backward", time, "The backward pass of a training step"), optional: true },
        { ...numbers("own_share", "Own", percent, "The share of device time in kernels that it wrote"), optional: true },
        { ...numbers("variants", "Hard inputs", count, "How many variants of the inputs were judged"), optional: true },
        { key: "runner_up", title: "Runner-up", show, optional: true },
        { ...numbers("lead", "Lead", times), optional: true },
        { key: "note", title: "Note", optional: true },
      ],
      this.contest.winners.map((row, place) => ({ ...row, place })),
    );
  }

  rejected() {
    return this.contest.rejections.map(([place, ...words]) => {
      const [solution, status, reason, log] = words.map((word) => this.texts[word]);
      return { place, solution, status, reason, log };
    });
  }

  listRejections() {
    const [matches, rows] = [matcher(byId("rejection-filter").value), this.rejected()];
    this.rejections.whenEmpty = rows.length ? `None of the ${counted(rows.length, "rejection")} matches.` : "None.";
    this.rejections.show(
      [
        { key: "solution", title: "Solution", show: (name) => this.sourceLink(name) },
        this.sizeColumn(),
        { key: "status", title: "Verdict", show: (status) => element("span", { className: "bad" }, status) },
        { key: "reason", title: "Reason", show: explain, className: "words" },
      ],
      rows.filter((row) => matches(row.solution, row.status, row.reason)),
    );
  }
}

function explain(reason, { log }) {
  return log.trim() === reason.trim() || !log ? reason : element("details", {}, element("summary", {}, reason), element("pre", {}, log));
}

// What the latency can be drawn against. The first that tells the most workloads apart leads.
function measuresOfSize(cases) {
  const axes = new Set(cases.flatMap((workload) => workload.axes.map(([name]) => name)));
  const sizes = [...axes].map((name) => ({ name, of: (workload) => new Map(workload.axes).get(name), show: count, base: 2 }));
  const moved = ({ limit }) => (limit?.time_ms ? limit.read_bytes + limit.written_bytes : undefined);
  sizes.push({ name: "bytes moved", of: moved, show: (bytes) => amount(bytes, "B") });
  const places = new Map(cases.map((workload, place) => [workload, place]));
  const ticks = namedAxis(cases.map((workload) => label(workload.axes.map(([, size]) => size).join(", ") || workload.label)));
  const told = ({ of }) => new Set(cases.map(of)).size;
  const usable = sizes.filter((size) => cases.every((workload) => size.of(workload) !== undefined) && told(size) > 1);
  return [...usable.sort((a, b) => told(b) - told(a)), { name: "workload", of: (workload) => places.get(workload), ticks }];
}
