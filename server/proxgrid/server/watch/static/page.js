// The page's state and its sections. A report has its data inside it; a dashboard asks for it.

const embedded = JSON.parse(byId("data").textContent);
const view = { data: embedded, shown: 0, picked: null, round: null, served: !embedded, asks: 0 };

const shownRun = () => view.data.runs[view.shown];
const fetchJson = async (path) => (await fetch(path)).json();
const meter = (fraction) => el("div.meter", {}, el("div", { style: `width: ${percent(fraction)}` }));
const latest = (run, key) => lookUp(run.curves, key).at(-1)?.[1];
const scores = (runs) => curveKeys(runs).filter((key) => key.includes("/"));
const moved = (run) => bytes((run.totals.bytes_down ?? 0) + (run.totals.bytes_up ?? 0));

function drawHeader(runs, run) {
  const shared = Object.entries(run.settings)
    .filter(([key, value]) => runs.every((other) => other.settings[key] === value));
  const title = runs.length > 1 ? `${runs.length} runs of ${runs[0].app}` : run.app;
  const facts = runs.length > 1 ? [] : [`run ${run.name}`, ...run.stages.map((x) => x.strategy)];
  const settings = [...facts, ...shared.map((pair) => pair.join("="))].join(" · ");
  document.title = `${title} · proxgrid`;
  byId("title").textContent = title;
  Object.assign(byId("settings"), { textContent: settings, title: settings });
  const status = !embedded && !view.served && run.status === "running" ? "lost" : run.status;
  const textContent = status === "lost" ? "no connection" : status;
  Object.assign(byId("status"), { textContent, className: `tag ${status}`, hidden: runs.length > 1 });
  const gone = !embedded && !view.served && "The server has gone. To see all of the run: proxgrid report";
  const notice = [run.failure, gone].filter(Boolean).join("\n\n");
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
}

function tiles(run) {
  const tile = (title, value, below) =>
    el("div.card.tile", {}, el("div.muted", {}, title), el("b", {}, value), el("div.muted", {}, below));
  const { stage, round } = place(run, Math.max(run.count - 1, 0)), { totals } = run;
  const planned = run.stages[stage - 1]?.rounds ?? 0;
  const pace = run.pace ? `${duration(run.pace)} a round` : "";
  return [
    tile(run.stages.length > 1 ? `Rounds of stage ${stage}` : "Rounds",
      `${whole(round)} / ${whole(planned)}`, meter(round / (planned || 1))),
    run.status === "running" && run.pace
      ? tile("Time left", duration(Math.ceil(run.pace * (planned - round))), pace)
      : tile("Time", duration(totals.seconds ?? 0), pace),
    ...scores([run]).slice(0, 2).map((key) =>
      tile(key, number(latest(run, key)), `from ${number(lookUp(run.curves, key)[0][1])}`)),
    tile("Nodes", whole(totals.nodes), `${whole(totals.partial)} partial, ${whole(totals.rejected)} rejected`),
    tile("Moved", moved(run), `${bytes(totals.bytes_up ?? 0)} of it from nodes`),
  ];
}

function runsTable(runs) {
  const keys = scores(runs).slice(0, 4);
  const rows = runs.map((run, index) => [
    { className: index === view.shown ? "pick picked" : "pick", title: run.name,
      onclick: () => draw({ shown: index, picked: null, round: null }) },
    [el("i.swatch", { style: `background: ${runColour(index)}` }), el("b", {}, run.label)],
    ...keys.map((key) => number(latest(run, key))),
    number(latest(run, "drift")), whole(run.totals.rounds), duration(run.totals.seconds ?? 0),
    moved(run), el(`span.tag.${run.status}`, {}, run.status),
  ]);
  return [table(["Run", ...keys, "Drift", "Rounds", "Time", "Moved", ""], rows)];
}

function liveNodes(live) {
  const counts = Object.entries(live.counts)
    .map(([state, count]) => el(`span.tag.${state}`, {}, `${whole(count)} ${state}`));
  const chips = live.nodes.map(({ name, state, doing, fraction }) => el(`div.chip.${state}`, {},
    el("div", {}, el("span.name", { title: name }, name),
      el("span.doing", {}, fraction == null ? doing : `${doing} ${percent(fraction)}`)),
    meter(fraction ?? 0)));
  const heading = el("h2", {}, live.waiting || "The server is at work");
  return [el("div.bar", {}, heading, counts), el("div.chips", {}, chips)];
}

function nodesTable(run) {
  const count = (kind, value) => (value ? el(`span.tag.${kind}`, {}, whole(value)) : el("span.muted", {}, "·"));
  const rows = run.nodes.map((node) => [
    { className: node.name === view.picked ? "pick picked" : "pick", onclick: () => pick(node.name) },
    el("div.name", { title: node.name }, node.name),
    node.trainings ? duration(node.training_seconds / node.trainings) : "–",
    ...["straggler", "partial", "rejected"].map((kind) => count(kind, node[kind])),
  ]);
  const some = run.nodes.length < run.totals.nodes ? `: ${run.nodes.length} of ${whole(run.totals.nodes)}` : "";
  return [
    el("div.bar", {}, el("h2", {}, `Nodes${some}`), el("span.muted", {}, "Click one for its curves")),
    table(["Name", "Trains in", "Straggler", "Partial", "Rejected"], rows),
  ];
}

function rejectionsTable(run) {
  const rows = run.rejections.map(({ x, name, phase, reason }) => {
    const gist = reason.split("\n")[0].slice(0, 200);
    const why = gist === reason ? reason : el("details", {}, el("summary", {}, gist), el("pre", {}, reason));
    const round = el("span.pick", { onclick: () => showRound(x) }, roundName(run, x));
    return [{}, round, el("div.name", { title: name }, name), phase, why];
  });
  const some = rows.length < run.totals.rejected ? `: the last ${rows.length} of ${whole(run.totals.rejected)}` : "";
  return [el("div.bar", {}, el("h2", {}, `Rejected replies${some}`)), table(["When", "Node", "Phase", "Why"], rows)];
}

function drawRound(runs, run) {
  const round = view.round ?? run.rounds.at(-1), filter = byId("filter").value;
  const whose = runs.length > 1 ? `, ${run.label}` : "";
  byId("round-title").textContent = round ? `Timeline of ${roundName(run, round.x)}${whose}` : "Timeline";
  Object.assign(byId("round"), { max: Math.max(run.count - 1, 0), value: round?.x ?? 0 });
  byId("latest").disabled = !view.round;
  const signature = [run.name, round?.x, round?.seconds, filter, view.picked];
  fill("timeline", signature, () => timeline(round, filter, view.picked, pick));
}

function draw(changes) {
  Object.assign(view, changes);
  if (!view.data?.runs.length) return;
  const { runs, live } = view.data, run = shownRun();
  const section = (id, wanted, signature, children) => {
    byId(id).hidden = !wanted;
    if (wanted) fill(id, [run.name, signature], children);
  };
  drawHeader(runs, run);
  section("tiles", runs.length === 1, [run.totals, run.status, run.stages], () => tiles(run));
  section("runs", runs.length > 1, colour("blue"), () => runsTable(runs));
  section("live", live && view.served, live, () => liveNodes(live));
  section("nodes", true, [run.nodes, view.picked], () => nodesTable(run));
  section("rejections", run.rejections.length, run.totals.rejected, () => rejectionsTable(run));
  drawRound(runs, run);
  drawCharts(runs, view.shown, view.picked, showRound);
}

function pick(name) {
  draw({ picked: name === view.picked ? null : name });
  if (view.served) refresh();
}

// Without a server to ask, the nearest round that the page holds is shown.
async function showRound(x) {
  if (x == null) return;
  const ask = ++view.asks;
  const [nearest] = [...shownRun().rounds].sort((a, b) => Math.abs(a.x - x) - Math.abs(b.x - x));
  const round = view.served ? await fetchJson(`round?x=${x}`).catch(() => nearest) : nearest;
  if (ask === view.asks) draw({ round });
}

async function refresh() {
  const query = view.picked === null ? "" : `?node=${encodeURIComponent(view.picked)}`;
  const data = await fetchJson(`data${query}`).catch(() => null);
  if (!data?.runs.length) return draw({ served: false });
  const another = data.runs[0].name !== view.data?.runs[0].name;
  draw({ data, served: true, ...(another && { round: null }) });
}

// It goes on asking after the end, and so picks up a resumed run or the next one.
async function poll() {
  try {
    if (!document.hidden || !view.data) await refresh();
  } finally {
    setTimeout(poll, 1000);
  }
}

function setTheme(dark) {
  document.documentElement.classList.toggle("dark", dark);
  draw();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(prefersDark.matches);
byId("theme").onclick = () => setTheme(!document.documentElement.classList.contains("dark"));
byId("round").oninput = (event) => showRound(Number(event.target.value));
byId("latest").onclick = () => draw({ round: null });
byId("filter").oninput = () => draw();
setTheme(prefersDark.matches);
if (!embedded) poll();
