-- The inventory service. Its commands are safe only because each is claimed; its compensation undoes what it finds.

CREATE TABLE stock (product integer PRIMARY KEY, received integer NOT NULL, on_hand integer NOT NULL CHECK (on_hand >= 0));
CREATE TABLE reservations (order_id bigint NOT NULL, product integer NOT NULL, quantity integer NOT NULL);
CREATE INDEX ON reservations (order_id);

-- The first product soon sells out.
INSERT INTO stock SELECT product, received, received
FROM generate_series(0, 19) AS product, LATERAL (SELECT CASE product WHEN 0 THEN 5 ELSE 100000 END) AS delivery (received);

CREATE PROCEDURE handle(event_id text, event_type text, event jsonb) LANGUAGE plpgsql AS $$
DECLARE
    wanted record;
    succeeded boolean := true;
BEGIN
    SELECT * INTO wanted FROM jsonb_to_record(event) AS (id bigint, product integer, quantity integer);
    CASE event_type
    WHEN 'ReserveStock' THEN
        UPDATE stock SET on_hand = on_hand - wanted.quantity WHERE product = wanted.product AND on_hand >= wanted.quantity;
        succeeded := FOUND;
        INSERT INTO reservations SELECT wanted.id, wanted.product, wanted.quantity WHERE succeeded;
    WHEN 'ReleaseStock' THEN
        WITH released AS (DELETE FROM reservations WHERE order_id = wanted.id RETURNING *)
        UPDATE stock SET on_hand = on_hand + quantity FROM released WHERE stock.product = released.product;
    END CASE;
    PERFORM outbox.emit('CheckoutReply', wanted.id, 'Reply',
        jsonb_build_object('command_id', event_id, 'succeeded', succeeded), schema_version => 1);
END $$;
