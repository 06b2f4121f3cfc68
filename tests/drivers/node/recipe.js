// Places an order through node-postgres. The argument is a database URL.

import pg from "pg";

const client = new pg.Client(process.argv[2]);
await client.connect();

await client.query("BEGIN");
await client.query("INSERT INTO orders (id) VALUES ($1)", [42]);
await client.query("SELECT outbox.emit('Order', $1, 'OrderPlaced', $2, $3)", [
  42,
  JSON.stringify({ total: 60000 }),
  JSON.stringify({ tenant: "a" }),
]);
await client.query("COMMIT");

await client.end();
