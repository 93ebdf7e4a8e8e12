// One round, with a lane for each node.

const LANES = 60;

function taskBars(task, length) {
  const bar = (classes, start, seconds) => el(`i.${classes}`, {
    style: `left: ${(100 * start) / length}%; width: ${(100 * seconds) / length}%`,
    title: `${task.phase}: ${duration(task.seconds)}, of which download ${duration(task.download)}, ` +
      `work ${duration(task.work)} and upload ${duration(task.upload)}\n${task.rejected ?? ""}`,
  });
  // A node reports its own times, so they are held to the span that the server saw.
  const within = (seconds, most) => Math.min(Math.max(seconds ?? 0, 0), most);
  const upload = within(task.upload, task.seconds), download = within(task.download, task.seconds - upload);
  const room = task.seconds - upload - download, end = task.start + task.seconds - upload;
  const work = task.rejected && !task.work ? room : within(task.work, room);
  const kind = task.rejected ? ".rejected" : task.partial ? ".partial"
    : task.phase.startsWith("train") ? "" : ".evaluate";
  return [
    bar("span", task.start, task.seconds),
    bar("download", task.start, download),
    task.bytes_up > 0 && bar("upload", end, upload),
    bar(`work${kind}`, end - work, work),
  ];
}

function lane(name, tasks, length, picked, onPick) {
  const partial = tasks.find((task) => task.partial);
  const tags = [
    tasks.some((task) => task.rejected) && el("span.tag.rejected", {}, "rejected"),
    tasks.some((task) => task.straggler) && el("span.tag.straggler", {}, "straggler"),
    partial && el("span.tag.partial", {}, `${percent(partial.done / partial.asked)} done`),
  ];
  return el(`div.lane.pick${name === picked ? ".picked" : ""}`, { onclick: () => onPick(name) },
    el("div.name", { title: name }, name),
    el("div.track", {}, tasks.flatMap((task) => taskBars(task, length))),
    el("div", {}, tags));
}

function timeline(round, filter, picked, onPick) {
  const byName = new Map();
  for (const task of round?.tasks ?? []) {
    if (task.name.includes(filter)) byName.set(task.name, [...(byName.get(task.name) ?? []), task]);
  }
  if (!byName.size) return [el("p.muted", {}, filter ? "No such node took part." : "No node has taken part.")];
  const length = round.tasks.reduce((most, task) => Math.max(most, task.start + task.seconds), 1e-6);
  const sum = (tasks, measure) => tasks.reduce((total, task) => total + measure(task), 0);
  const trouble = (task) => (task.rejected ? 2 * length : task.partial ? length : 0) + task.seconds;
  const lanes = [...byName];
  if (lanes.length > FEW_NODES) lanes.sort((a, b) => sum(b[1], trouble) - sum(a[1], trouble));
  const ticks = [0, 1, 2, 3, 4].map((quarter) => el("span", {}, duration((length * quarter) / 4)));
  return [
    el("div.scroll", {},
      lanes.slice(0, LANES).map(([name, tasks]) => lane(name, tasks, length, picked, onPick)),
      lanes.length > LANES && el("p.muted", {}, `and ${whole(lanes.length - LANES)} quicker nodes`)),
    el("div.lane.muted", {}, el("div"), el("div.ticks", {}, ticks)),
    round.note && el("p.muted", {}, `This round had ${round.note}.`),
  ];
}
