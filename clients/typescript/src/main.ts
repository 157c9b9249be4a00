// Gets one gradient from a table and one through ask and tell, with types generated from OpenAPI.
import createClient from "openapi-fetch";
import type { components, paths } from "./schema.js";

type Problem = components["schemas"]["Problem"];

const key = process.env.GRADMILL_API_KEY;
const client = createClient<paths>({
  baseUrl: process.env.GRADMILL_URL ?? "http://127.0.0.1:8000",
  headers: key ? { Authorization: `Bearer ${key}` } : {},
});

async function reply<T>(call: Promise<{ data?: T; error?: Problem }>): Promise<T> {
  const { data, error } = await call;
  if (data === undefined) throw new Error(`${error?.code}: ${error?.detail}`);
  return data;
}

const logits = [0, 1, 0.5];
const payoffs = [1, 2, 3];

const exact = await reply(
  client.POST("/v1/estimate", { body: { logits, reward: { table: payoffs } } }),
);

const ask = await reply(
  client.POST("/v1/ask", { body: { logits, estimator: "rloo", samples: 4096, seed: 1 } }),
);
// The schema allows a tensor any number of axes. With one variable, each sample is an index.
const rewards = (ask.samples as number[]).map((action) => payoffs[action]!);
const sampled = await reply(client.POST("/v1/tell", { body: { id: ask.id, rewards } }));

console.log(
  JSON.stringify({
    exact: exact.gradient,
    sampled: sampled.gradient,
    stderr: sampled.diagnostics?.stderr,
  }),
);
