// A minimal proxgrid node, as docs/protocol.md describes it: no resuming, references or int8.
import { randomBytes, X509Certificate } from "node:crypto";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { hostname } from "node:os";
import { setTimeout } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

import { measure, train } from "./softmax.js";

const CHUNK_BYTES = 1 << 20;
const APP_RAISED = 2;
const FINAL = ["UNAUTHENTICATED", "ALREADY_EXISTS", "FAILED_PRECONDITION", "ABORTED"];

const schema = loadSync("proxgrid/v1/grid.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: String, // ids do not fit in a double
  defaults: true,
  oneofs: true,
});
const { Grid } = grpc.loadPackageDefinition(schema).proxgrid.v1;

function readInvitation(text) {
  try {
    const bytes = Buffer.from(text.trim().match(/^pg1_(.+)$/)[1], "base64url");
    const { address, authority, roots, token } = schema["proxgrid.v1.Invitation"].deserialize(bytes);
    const pem = roots.map((der) => new X509Certificate(der).toString()).join("");
    if (pem && token.length === 16) {
      return { address, authority, roots: pem, token: token.toString("hex") };
    }
  } catch {
    // Every way of being cut short has the same remedy.
  }
  throw new Error("that is not a whole invitation: copy all that `proxgrid invite` prints");
}

/** The secret is saved before it is first sent, so that a join which is cut off can be repeated. */
function loadIdentity({ state, join, name }) {
  const { token = "", ...server } = join ? readInvitation(join) : {};
  if (!existsSync(state)) {
    if (!join) throw new Error(`there is no ${state}: give --join INVITATION`);
    const made = { name: name ?? hostname(), secret: randomBytes(32).toString("hex"), ...server };
    writeFileSync(state, JSON.stringify(made), { mode: 0o600, flag: "wx" });
  }
  const identity = JSON.parse(readFileSync(state, "utf8"));
  // No server may learn a secret that another would take.
  if ((join && server.roots !== identity.roots) || (name && name !== identity.name)) {
    throw new Error(`${state} is for another server or name: give another --state`);
  }
  return { ...identity, token };
}

const valuesOf = (record) => Object.fromEntries(record.items.map((x) => [x.name, x[x.value]]));
const recordOf = (task, name) => task.message.content.entries.find((x) => x.name === name);
const countOf = (array) => array.shape.reduce((count, length) => count * Number(length), 1);

/** The arrays of a task that is for this model. All are float64, so none has padding. */
function arraysOf(task, features) {
  const arrays = task.message.content.entries.flatMap((entry) => entry.arrays?.arrays ?? []);
  const found = arrays.map(({ dtype, shape }) => `${dtype}[${shape}]`).join(" and ");
  const classes = arrays[1]?.shape[0];
  if (found !== `float64[${features},${classes}] and float64[${classes}]`) {
    throw new Error(`this node has softmax regression on ${features} features, not ${found}`);
  }
  return arrays;
}

/** The reply's records and its payload. */
async function handle(job, runConfig, data) {
  const arrays = arraysOf(job.task, data.train.x[0].length);
  const payload = await job.payload(8 * arrays.reduce((sum, array) => sum + countOf(array), 0));
  let at = 0;
  const received = arrays.map((array) =>
    Float64Array.from({ length: countOf(array) }, () => payload.readDoubleLE(8 * at++)),
  );
  const metrics = (values) => ({
    name: "metrics",
    metrics: { items: Object.entries(values).map(([name, real]) => ({ name, real })) },
  });

  const type = job.task.message.metadata.messageType;
  if (type === "evaluate") return [[metrics(measure(received, data.test))], Buffer.alloc(0)];
  if (type !== "train") throw new Error(`this node has no handler for ${type}`);
  const mu = Number(valuesOf(recordOf(job.task, "config").config)["proximal-mu"] ?? 0);
  const settings = { mu, lr: Number(runConfig.lr), epochs: Number(runConfig.epochs) };
  const weights = await train(received, data.train, settings, () => job.stop);
  const bytes = Buffer.alloc(payload.length);
  weights.flatMap((w) => [...w]).forEach((value, i) => bytes.writeDoubleLE(value, 8 * i));
  return [[{ name: "arrays", arrays: { arrays } }, metrics(measure(weights, data.train))], bytes];
}

/** A task, and as much of its payload as has come. */
class Job {
  stop = false;
  #chunks = [];
  #size = 0;
  #wake = () => {};

  constructor(task) {
    this.task = task;
  }

  add(chunk) {
    this.#chunks.push(chunk);
    this.#size += chunk.length;
    this.#wake();
  }

  async payload(size) {
    while (this.#size < size) await new Promise((wake) => (this.#wake = wake));
    return Buffer.concat(this.#chunks);
  }
}

/** Serves one stream. Returns the server's End, if it came. */
async function converse(call, data) {
  let runConfig, current;

  async function answer(job) {
    const [message, payload] = await handle(job, runConfig, data).then(
      ([entries, bytes]) => [{ content: { entries } }, bytes],
      (error) => [{ error: { code: APP_RAISED, reason: error.message } }, Buffer.alloc(0)],
    );
    if (job !== current) return;
    call.write({ reply: { taskId: job.task.id, message } });
    for (let offset = 0; offset < payload.length; offset += CHUNK_BYTES) {
      call.write({ data: payload.subarray(offset, offset + CHUNK_BYTES), offset });
    }
    const { groupId, messageType } = job.task.message.metadata;
    console.log(`Round ${groupId}, ${messageType}: ${message.error?.reason ?? "replied"}`);
  }

  function take(job) {
    if (current) current.stop = true;
    current = job;
    if (job) answer(job);
  }

  call.write({ hello: { version: 1 } });
  try {
    for await (const frame of call) {
      if (frame.welcome) {
        runConfig = valuesOf(frame.welcome.runConfig ?? { items: [] });
        console.log("Connected");
      }
      if (frame.task) take(new Job(frame.task));
      if (frame.cancel) take(null);
      if (frame.wrapUp && current) current.stop = true;
      if (frame.end) return frame.end;
      if (frame.data.length) current?.add(frame.data);
    }
  } finally {
    take(null);
  }
}

async function main() {
  const text = { type: "string" };
  const state = { ...text, default: "identity.json" };
  const options = parseArgs({ options: { data: text, join: text, name: text, server: text, state } });
  if (!options.values.data) throw new Error("give --data FILE; README.md says how to make one");
  const data = JSON.parse(readFileSync(options.values.data, "utf8"));
  const identity = loadIdentity(options.values);
  const address = options.values.server ?? identity.address;

  const metadata = new grpc.Metadata();
  metadata.set("proxgrid-name-bin", Buffer.from(identity.name));
  metadata.set("proxgrid-secret", identity.secret);
  metadata.set("proxgrid-invitation", identity.token);
  for (let said; ; await setTimeout(500 + 500 * Math.random())) {
    const grid = new Grid(address, grpc.credentials.createSsl(Buffer.from(identity.roots)), {
      "grpc.ssl_target_name_override": identity.authority,
      "grpc.max_receive_message_length": 34 << 20,
      "grpc.keepalive_time_ms": 2000,
      "grpc.keepalive_timeout_ms": 5000,
      "grpc.enable_http_proxy": 0,
    });
    const call = grid.connect(metadata);
    try {
      const end = await converse(call, data);
      if (end) return console.log(`The run has ended${end.failure && `: ${end.failure}`}`);
    } catch (error) {
      if (error.details === undefined) throw error;
      if (FINAL.includes(grpc.status[error.code])) throw new Error(`refused: ${error.details}`);
      if (said !== error.code) console.log(`Waiting for the server at ${address}: ${error.details}`);
      said = error.code;
    } finally {
      call.on("error", () => {}).cancel();
      grid.close();
    }
  }
}

main().catch((error) => {
  console.error(`Error: ${error.message}`);
  process.exitCode = 1;
});
