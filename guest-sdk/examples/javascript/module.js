// Sends orders over a limit to a topic of their own. Config: {"over": 50000}
// It leaves the payload alone, since JSON.parse() rounds big numbers.

import { log } from "outbox:module/host@0.1.0";

/** @typedef {typeof import("outbox:module/transformer@0.1.0")} Transformer */

let limit = 0;

/** @type {Transformer["transform"]} */
function route(event) {
  const order = event.value ? JSON.parse(new TextDecoder().decode(event.value)) : {};
  if (order.total < 0) {
    throw "the total is negative";
  }
  const large = order.total > limit;
  if (large) {
    log("info", `order ${event.aggregateId} is large`);
  }
  return [
    {
      topic: large ? `${event.topic}.large` : undefined,
      key: { tag: "keep" },
      value: { tag: "keep" },
      removeHeaders: [],
      addHeaders: [{ name: "language", value: new TextEncoder().encode("javascript") }],
    },
  ];
}

/** @type {Transformer} */
export const transformer = {
  configure(config) {
    limit = JSON.parse(config).over ?? 50000;
  },

  transform(event) {
    try {
      return route(event);
    } catch (error) {
      // A thrown string rejects the event with that reason. Anything else would crash the module and lose its message.
      throw String(error);
    }
  },
};
