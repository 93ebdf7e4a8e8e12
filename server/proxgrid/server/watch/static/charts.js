// One chart for each curve: the runs overlaid, or one run over the spread of its nodes.

const HUES = ["blue", "amber", "green", "pink", "violet", "teal", "red", "grey"];
const FEW_NODES = 12;
const MEASURES = new Map([
  ["drift", ["Drift", number]],
  ["seconds", ["Round time", duration]],
  ["bytes_down", ["Bytes to nodes", bytes]],
  ["bytes_up", ["Bytes from nodes", bytes]],
  ["mu", ["mu", number]],
]);
const charts = new Map();

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runColour = (index) => colour(HUES[index % HUES.length]);
const lookUp = (pairs, key) => pairs?.find((pair) => pair[0] === key)?.[1] ?? [];
const column = (points, index = 1) => [points.map((p) => p[0]), points.map((p) => p[index])];

// What the model scored comes first, then what training did, then what it cost.
function curveKeys(runs) {
  const order = ["central/", "evaluate/", "train/", ...MEASURES.keys()];
  const rank = (key) => order.findIndex((start) => key.startsWith(start));
  const varies = (run) => new Set(lookUp(run.curves, "mu").map((p) => p[1])).size > 1;
  return [...new Set(runs.flatMap((run) => run.curves.map(([key]) => key)))]
    .filter((key) => key !== "mu" || runs.some(varies))
    .sort((a, b) => rank(a) - rank(b));
}

function linesOf(key, runs, shown, picked) {
  const lines = [], run = runs[shown];
  const add = (data, stroke, width, more) => lines.push({ data, stroke, width, ...more });
  const spread = runs.length === 1 ? lookUp(run.spreads, key) : [];
  if (spread.length && run.totals.nodes > FEW_NODES) {
    for (const edge of [2, 1]) add(column(spread, edge), "transparent", 0, { edge });
  } else if (spread.length) {
    for (const [, curves] of run.nodeCurves) add(column(lookUp(curves, key)), `${colour("blue")}50`, 1);
  }
  runs.forEach((each, index) => {
    const dash = index < HUES.length ? undefined : [6, 4];
    add(column(lookUp(each.curves, key)), runColour(index), runs.length > 1 ? 1.75 : 2.5, { named: true, dash });
  });
  const own = lookUp(lookUp(run.nodeCurves, picked), key);
  if (own.length) add(column(own), colour(runs.length > 1 ? "text" : "amber"), 1.5, { named: true });
  return lines;
}

function makeChart(key) {
  const [title, format] = MEASURES.get(key) ?? [key, number];
  const value = el("div.value"), area = el("div");
  const heading = el("div.bar", {}, el("h2", { title }, title), value);
  const chart = { format, value, area, card: el("div.card.chart", {}, heading, area) };
  new ResizeObserver(() => chart.plot?.setSize(sizeOf(chart))).observe(area);
  charts.set(key, chart);
  return chart;
}

const sizeOf = (chart) => ({ width: chart.area.clientWidth, height: 150 });

// The values under the pointer, or else the latest.
function readOut(chart, plot) {
  const index = plot.cursor.idx;
  const values = chart.lines.flatMap((line, i) => {
    const ys = plot.data[i + 1].slice(0, index == null ? undefined : index + 1);
    const y = ys.findLast((value) => value !== undefined);
    const text = y == null ? "–" : chart.format(y, chart.crowded ? 3 : 4);
    return line.named ? [el("span", { style: `color: ${line.stroke}` }, text)] : [];
  });
  const where = index == null ? "" : el("small.muted", {}, `at ${plot.data[0][index]}`);
  chart.value.replaceChildren(where, ...(chart.crowded && index == null ? [] : values));
}

function plotChart(key, chart, data, onRound) {
  const axis = { stroke: colour("muted"), font: "11px Inter, system-ui, sans-serif", ticks: { show: false } };
  const steps = [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((x) => x * 10 ** power));
  const fromZero = MEASURES.has(key) ? { range: (_, low, high) => [0, high * 1.1 || 1] } : {};
  const series = chart.lines.map(({ stroke, width, dash, named }, i) => ({
    stroke, width, dash,
    points: { show: (plot) => named && plot.data[i + 1].filter((y) => y != null).length < 3, fill: stroke },
  }));
  chart.plot?.destroy();
  chart.plot = new uPlot({
    ...sizeOf(chart),
    padding: [8, 10, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, sync: { key: "round" } },
    scales: { x: { time: false }, y: fromZero },
    axes: [
      { ...axis, size: 22, gap: 4, incrs: steps, grid: { show: false } },
      { ...axis, size: 52, space: 28, grid: { stroke: colour("line"), width: 1 },
        values: (_, ticks) => ticks.map((tick) => chart.format(tick)) },
    ],
    series: [{}, ...series],
    bands: chart.lines[0].edge ? [{ series: [1, 2], fill: `${colour("blue")}1c` }] : [],
    hooks: { setCursor: [(plot) => readOut(chart, plot)] },
  }, data, chart.area);
  chart.plot.over.addEventListener("click", () => onRound(chart.plot.data[0][chart.plot.cursor.idx]));
}

function drawCharts(runs, shown, picked, onRound) {
  const keys = curveKeys(runs);
  fill("charts", keys, () => keys.map((key) => (charts.get(key) ?? makeChart(key)).card));
  for (const key of keys) {
    const chart = charts.get(key);
    chart.lines = linesOf(key, runs, shown, picked);
    chart.crowded = runs.length > 1;
    const data = uPlot.join(chart.lines.map((line) => line.data));
    const look = chart.lines.map((line) => line.stroke).join();
    if (look !== chart.look) {
      plotChart(key, chart, data, onRound);
    } else {
      const { min, max } = chart.plot.scales.x, xs = chart.plot.data[0];
      const zoomed = min > xs[0] || max < xs.at(-1);
      chart.plot.setData(data, !zoomed);
      if (zoomed) chart.plot.redraw();
    }
    chart.look = look;
    readOut(chart, chart.plot);
  }
}
