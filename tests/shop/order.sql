-- The order service runs the saga. It reads the participants' replies, and the saga's own end.

CREATE TABLE orders (
    id       bigint PRIMARY KEY,
    customer integer NOT NULL,
    product  integer NOT NULL,
    quantity integer NOT NULL,
    total    bigint NOT NULL,
    state    text NOT NULL DEFAULT 'pending' CHECK (state IN ('pending', 'confirmed', 'cancelled')),
    reason   text
);

SELECT outbox.define_saga('Checkout', '[
    {
        "name": "reserve",
        "command": {"aggregate_type": "Inventory", "event_type": "ReserveStock", "key": "product", "schema_version": 1},
        "compensation": {"event_type": "ReleaseStock"},
        "timeout": "5s"
    },
    {
        "name": "charge",
        "command": {"aggregate_type": "Payment", "event_type": "Charge", "key": "customer", "schema_version": 1},
        "compensation": {"event_type": "Refund"},
        "timeout": "5s"
    }
]');

CREATE PROCEDURE place_order(id bigint, customer integer, product integer, quantity integer, total bigint)
LANGUAGE sql AS $$
    WITH placed AS (INSERT INTO orders VALUES (id, customer, product, quantity, total) RETURNING *)
    SELECT outbox.start_saga('Checkout', id, to_jsonb(placed) - 'state' - 'reason') FROM placed;
$$;

CREATE PROCEDURE handle(event_id text, event_type text, event jsonb) LANGUAGE plpgsql AS $$
BEGIN
    CASE event_type
    WHEN 'Reply' THEN
        PERFORM outbox.saga_reply(event ->> 'command_id', (event -> 'succeeded')::boolean);
    WHEN 'SagaCompleted' THEN
        UPDATE orders SET state = 'confirmed' WHERE id = (event ->> 'saga_id')::bigint;
    WHEN 'SagaCompensated', 'SagaStuck' THEN
        UPDATE orders SET state = 'cancelled', reason = concat(event ->> 'step', ' ', event ->> 'reason')
        WHERE id = (event ->> 'saga_id')::bigint;
    END CASE;
END $$;
