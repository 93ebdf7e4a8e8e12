// Elements and numbers. Whatever a run holds reaches the page as a text node, never as markup.

const byId = (id) => document.getElementById(id);

function el(kind, properties, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

function table(headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el("th", {}, heading)));
  const body = rows.map(([properties, ...cells]) =>
    el("tr", properties, cells.map((cell) => el("td", {}, cell))));
  return el("div.scroll", {}, el("table", {}, head, body));
}

// Redraws only on a change, so that a selection, an open reason and the scroll position last.
function fill(id, signature, children) {
  const box = byId(id), text = JSON.stringify(signature);
  if (box.signature === text) return;
  const top = box.querySelector(".scroll")?.scrollTop;
  box.signature = text;
  box.replaceChildren(...children().filter(Boolean));
  if (top) box.querySelector(".scroll")?.scrollTo(0, top);
}

function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value), short = Number(value.toPrecision(digits));
  return size && (size < 1e-4 || size >= 1e6) ? value.toExponential(1) : String(short);
}

function bytes(value) {
  const power = Math.min(Math.floor(Math.log10(Math.max(value, 1)) / 3), 4);
  return `${number(value / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${number(seconds * 1000, 3)} ms`;
  if (seconds < 100) return `${number(seconds, 3)} s`;
  return seconds < 6000 ? `${number(seconds / 60, 2)} min` : `${number(seconds / 3600, 2)} h`;
}

const whole = (value) => (value ?? 0).toLocaleString("en");
const percent = (fraction) => `${Math.round(Math.min(Math.max(fraction, 0), 1) * 100)}%`;

// The stage and the round of a place on the x axis, which runs on through the stages.
function place(run, x) {
  const stage = Math.max(run.stageStarts.findLastIndex((start) => start <= x), 0);
  return { stage: stage + 1, round: x - (run.stageStarts[stage] ?? 0) };
}

function roundName(run, x) {
  const { stage, round } = place(run, x);
  return run.stages.length > 1 ? `stage ${stage}, round ${round}` : `round ${round}`;
}
