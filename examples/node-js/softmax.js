// The numpy starter's model. w is features × classes in row-major order, and b has one per class.
import { setImmediate } from "node:timers/promises";

const BATCH_SIZE = 10;

function logProbabilities([w, b], x) {
  const scores = b.map((bias, k) => x.reduce((sum, xi, i) => sum + xi * w[i * b.length + k], bias));
  const top = Math.max(...scores);
  const total = Math.log(scores.reduce((sum, score) => sum + Math.exp(score - top), 0));
  return scores.map((score) => score - top - total);
}

/** Of the mean cross-entropy on a batch, for each array of weights. */
function gradient(weights, xs, ys) {
  const [dw, db] = weights.map((array) => new Float64Array(array.length));
  xs.forEach((x, n) => {
    logProbabilities(weights, x).forEach((logP, k) => {
      const error = (Math.exp(logP) - (k === ys[n] ? 1 : 0)) / xs.length;
      x.forEach((xi, i) => (dw[i * db.length + k] += xi * error));
      db[k] += error;
    });
  });
  return [dw, db];
}

/** SGD on loss(w) + mu/2 · ‖w − received‖², over the examples in their order. */
export async function train(received, { x, y }, { mu, lr, epochs }, shouldStop) {
  const weights = received.map((array) => array.slice());
  for (let epoch = 0; epoch < epochs; epoch++) {
    for (let at = 0; at < y.length; at += BATCH_SIZE) {
      const slopes = gradient(weights, x.slice(at, at + BATCH_SIZE), y.slice(at, at + BATCH_SIZE));
      weights.forEach((w, a) => {
        w.forEach((wi, i) => (w[i] -= lr * (slopes[a][i] + mu * (wi - received[a][i]))));
      });
      // gRPC shares this thread, and the server drops a node that does not answer its pings.
      await setImmediate();
      if (shouldStop()) return weights;
    }
  }
  return weights;
}

export function measure(weights, { x, y }) {
  let [loss, right] = [0, 0];
  y.forEach((label, n) => {
    const scores = logProbabilities(weights, x[n]);
    loss -= scores[label];
    right += scores.indexOf(Math.max(...scores)) === label;
  });
  return { "num-examples": y.length, loss: loss / y.length, accuracy: right / y.length };
}
