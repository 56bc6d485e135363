// The three charts. Plotly reads tags and templates in its strings, so names go through `label`.

const LONGEST_LABEL = 36;
const MOST_LINES = 8;

function label(text) {
  const letters = [...text];
  const half = LONGEST_LABEL / 2;
  const shown = letters.length > LONGEST_LABEL ? [...letters.slice(0, half), "…", ...letters.slice(-half)] : letters;
  return shown.join("").replace(/[&<>%{}$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
}

const style = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function seriesColor(place) {
  const colors = style("--series").split(" ");
  return colors[place % colors.length];
}

function plot(id, traces, xaxis, yaxis, message = "") {
  const axis = ({ title, ticksWithin, ...rest }) => ({
    title: { text: title, font: { size: 12, color: style("--quiet") } },
    gridcolor: style("--line"),
    zeroline: false,
    automargin: true,
    visible: !message,
    ...rest,
  });
  const layout = {
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    margin: { l: 10, r: 10, t: 10, b: 10 },
    paper_bgcolor: style("--card"),
    plot_bgcolor: style("--card"),
    font: { family: "system-ui, sans-serif", size: 11, color: style("--text") },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    hovermode: "closest",
    annotations: message ? [{ text: message, showarrow: false, xref: "paper", yref: "paper" }] : [],
  };
  const config = { responsive: true, displayModeBar: false, showTips: false };
  return Plotly.react(byId(id), traces, layout, config).then((chart) => {
    chart.removeAllListeners("plotly_relayout");
    chart.on("plotly_relayout", (changes) => Object.keys(changes).some((key) => key.includes("range")) && retick(chart, { xaxis, yaxis }));
  });
}

// A zoom may leave an axis's ticks out of view.
function retick(chart, axes) {
  const changes = {};
  for (const [name, { ticksWithin }] of Object.entries(axes).filter(([, axis]) => axis.ticksWithin)) {
    const { tickvals, ticktext } = ticksWithin(...chart.layout[name].range);
    Object.assign(changes, { [`${name}.tickvals`]: tickvals, [`${name}.ticktext`]: ticktext });
  }
  return Plotly.relayout(chart, changes);
}

// An axis whose whole numbers stand for these names. Up to six are in view.
function namedAxis(names) {
  const ticksWithin = (low, high) => {
    const within = [...names.keys()].filter((place) => low <= place && place <= high);
    const tickvals = within.filter((_, at) => at % Math.ceil(within.length / 6) === 0);
    return { tickvals, ticktext: tickvals.map((place) => names[place]) };
  };
  return { type: "linear", ...ticksWithin(0, names.length), ticksWithin };
}

// A logarithmic axis, with round ticks that `show` writes out. Two or more are always in view.
function logAxis(title, values, show, base = 10) {
  const positive = values.filter((value) => value > 0).sort((a, b) => a - b);
  const [least, most] = [positive[0] ?? 1, positive.at(-1) ?? 1];
  const power = (value) => Math.log(value) / Math.log(base);
  const [low, high] = [Math.floor(power(least / 1.1)), Math.ceil(power(most * 1.1))];
  const steps = base === 10 && high - low <= 4 ? [1, 2, 5] : [1];
  const tickvals = [];
  const stride = Math.ceil((high - low + 1) / 10);
  for (let at = Math.floor(low / stride) * stride; at <= high; at += stride) {
    tickvals.push(...steps.map((step) => step * base ** at));
  }
  const ticksWithin = (...powers) => {
    const [from, to] = powers.map((at) => 10 ** at);
    const isIn = (tick) => from <= tick && tick <= to;
    const finer = [0.1, 0.5, 0.9].map((share) => Number((from * (to / from) ** share).toPrecision(3)));
    const ticks = tickvals.filter(isIn).length > 1 ? tickvals : finer.map((tick, at) => (isIn(tick) ? tick : [from, to][at % 2]));
    return { tickvals: ticks, ticktext: ticks.map(show) };
  };
  const axis = { title, type: "log", ticksWithin, tickvals, ticktext: tickvals.map(show) };
  if (tickvals.filter((tick) => least <= tick && tick <= most).length > 1) return axis;
  const ends = [tickvals.findLast((tick) => tick <= least) / 1.1, tickvals.find((tick) => tick >= most * 1.05) * 1.1];
  return { ...axis, range: ends.map(Math.log10) };
}

function guide(name, x, y, dash, hovertext) {
  const line = { color: style(dash === "solid" ? "--text" : "--quiet"), width: 1.3, dash };
  const mode = new Set(x).size > 1 ? "lines" : "markers";
  const marker = { symbol: "line-ew", size: 40, line };
  return { name, x, y, mode, line, marker, hovertext, hoverinfo: hovertext ? "text" : "name" };
}

function drawCurves(ps, authors, kind) {
  const drawn = authors.slice(0, MOST_LINES);
  const isChange = (_, place) => drawn.some((author) => author[kind][place] !== author[kind][place - 1]);
  const changes = ps.filter(isChange).filter((p) => p > 0);
  const [low, high] = [Math.min(0.5, ...changes) / 1.2, Math.max(2, ...changes) * 1.2];
  const traces = drawn.map((author, place) => ({
    name: label(author.author),
    x: ps.slice(1),
    y: author[kind].slice(1),
    mode: "lines",
    line: { shape: "vh", color: seriesColor(place), width: 2 },
    hoverinfo: "text",
    hovertext: ps.slice(1).map((p, at) => `${label(author.author)}<br>${percent(author[kind][at + 1])} above ${times(p)}`),
  }));
  const best = authors.length > drawn.length ? `, for the first ${drawn.length} authors` : "";
  const xaxis = logAxis(`speedup p${best}`, [low, high], (p) => `${p}×`, 2);
  const yaxis = { title: kind === "fast" ? "of all workloads" : "of those tried", tickformat: ".0%", range: [-0.02, 1.03] };
  return plot("curves", traces, { ...xaxis, range: [low, high].map(Math.log10) }, yaxis, drawn.length ? "" : "No author matches.");
}

// One solution's passes. An ungated time has an open marker.
function points(name, place, passes, x, y, describe) {
  return {
    name: label(name),
    x: passes.map(x),
    y: passes.map(y),
    line: { color: seriesColor(place), width: 1.6 },
    marker: { color: seriesColor(place), size: 7, symbol: passes.map((pass) => (pass.ungated ? "circle-open" : "circle")) },
    hoverinfo: "text",
    hovertext: passes.map((pass) => [label(name), label(pass.workload.label), describe(pass) + (pass.ungated ? ", ungated" : "")].join("<br>")),
  };
}

function drawLatency(lines, cases, size) {
  const ordered = (items, of) => [...items].sort((a, b) => size.of(of(a)) - size.of(of(b)));
  const describe = (pass) => time(pass.ms) + (pass.low < pass.high ? ` (${time(pass.low)} to ${time(pass.high)})` : "");
  const traces = lines.map(([name, unordered], place) => {
    const passes = ordered(unordered, (pass) => pass.workload);
    return {
      ...points(name, place, passes, (pass) => size.of(pass.workload), (pass) => pass.ms, describe),
      mode: "lines+markers",
      error_y: {
        array: passes.map((pass) => pass.high - pass.ms),
        arrayminus: passes.map((pass) => pass.ms - pass.low),
        color: seriesColor(place),
        thickness: 1,
      },
    };
  });
  for (const [name, dash, of] of [
    ["reference", "dot", (workload) => workload.reference_ms],
    ["speed of light", "solid", (workload) => workload.limit?.time_ms],
  ]) {
    const known = ordered(cases.filter(of), (workload) => workload);
    const texts = known.map((workload) => `${name}<br>${label(workload.label)}<br>${time(of(workload))}`);
    if (known.length) traces.push(guide(name, known.map(size.of), known.map(of), dash, texts));
  }
  const sizes = cases.map(size.of);
  const xaxis = size.ticks ?? (sizes.includes(0) ? { type: "linear" } : logAxis("", sizes, size.show, size.base));
  const yaxis = logAxis("", traces.flatMap((trace) => trace.y), time);
  return plot("latency", traces, { ...xaxis, title: label(size.name) }, yaxis, lines.length ? "" : "No solution has passed.");
}

// Work with no arithmetic has no place on the usual chart, and gets bandwidth against size.
function drawRoofline(lines, cases) {
  const moved = (limit) => limit.read_bytes + limit.written_bytes;
  const isCounted = (limit) => limit?.time_ms && limit.bytes_per_s && moved(limit);
  const computes = cases.some(({ limit }) => isCounted(limit) && limit.flops);
  const work = computes ? (limit) => limit.flops : moved;
  const across = computes ? (limit) => limit.flops / moved(limit) : moved;
  const fits = ({ limit }) => isCounted(limit) && work(limit);
  const limits = cases.filter(fits).map(({ limit }) => limit);
  if (!limits.length) {
    byId("roof").textContent = cases.find(({ limit }) => limit?.note)?.limit.note ?? "";
    return plot("roofline", [], {}, {}, "The speed of light is not known for these results.");
  }
  const unit = computes ? "FLOP/s" : "B/s";
  const rate = (pass) => (1e3 * work(pass.workload.limit)) / pass.ms;
  const describe = (pass) => `${amount(rate(pass), unit)}, ${percent(pass.workload.limit.time_ms / pass.ms)} of the limit`;
  const traces = lines.map(([name, passes], place) => ({
    ...points(name, place, passes.filter((pass) => fits(pass.workload)), (pass) => across(pass.workload.limit), rate, describe),
    mode: "markers",
  }));
  const peak = limits.reduce((a, b) => (b.bytes_per_s > a.bytes_per_s ? b : a));
  const [slope, top] = computes ? [peak.bytes_per_s, peak.flops_per_s] : [1e3 / peak.launch_ms, peak.bytes_per_s];
  const reach = limits.map(across).concat(top / slope);
  const x = [reach.reduce((a, b) => Math.min(a, b)) / 3, top / slope, reach.reduce((a, b) => Math.max(a, b)) * 3];
  traces.push(guide("speed of light", x, x.map((at) => Math.min(top, slope * at)), "solid"));
  byId("roof").textContent =
    `Measured peaks: ${amount(peak.bytes_per_s, "B/s")}, ${amount(peak.flops_per_s, "FLOP/s")} in ${peak.peak_dtype}, ` +
    `${time(peak.launch_ms)} for a launch.` +
    (limits.length < cases.length ? ` Not drawn: ${counted(cases.length - limits.length, "workload")} without a count.` : "");
  const xaxis = computes ? logAxis("operations per byte", x, (at) => `${Number(at.toPrecision(3))}`) : logAxis("bytes moved", x, (at) => amount(at, "B"));
  return plot("roofline", traces, xaxis, logAxis("", traces.flatMap((trace) => trace.y), (at) => amount(at, unit)));
}
