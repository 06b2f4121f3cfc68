-- The payment service.

CREATE TABLE accounts (
    customer  integer PRIMARY KEY,
    deposited bigint NOT NULL,
    balance   bigint NOT NULL CHECK (balance >= 0),
    -- This customer's bank takes the money and never says so.
    is_silent boolean NOT NULL
);
CREATE TABLE charges (order_id bigint NOT NULL, customer integer NOT NULL, amount bigint NOT NULL);
CREATE INDEX ON charges (order_id);

-- One customer in ten has no money, and one in fifty has a silent bank.
INSERT INTO accounts SELECT customer, deposited, deposited, customer % 50 = 1
FROM generate_series(0, 99) AS customer,
    LATERAL (SELECT CASE customer % 10 WHEN 0 THEN 0 ELSE 100000000 END) AS deposit (deposited);

CREATE PROCEDURE handle(event_id text, event_type text, event jsonb) LANGUAGE plpgsql AS $$
DECLARE
    bill record;
    succeeded boolean := true;
BEGIN
    SELECT * INTO bill FROM jsonb_to_record(event) AS (id bigint, customer integer, total bigint);
    CASE event_type
    WHEN 'Charge' THEN
        UPDATE accounts SET balance = balance - bill.total WHERE customer = bill.customer AND balance >= bill.total;
        succeeded := FOUND;
        INSERT INTO charges SELECT bill.id, bill.customer, bill.total WHERE succeeded;
        IF (SELECT is_silent FROM accounts WHERE customer = bill.customer) THEN
            RETURN;
        END IF;
    WHEN 'Refund' THEN
        WITH refunded AS (DELETE FROM charges WHERE order_id = bill.id RETURNING *)
        UPDATE accounts SET balance = balance + amount FROM refunded WHERE accounts.customer = refunded.customer;
    END CASE;
    PERFORM outbox.emit('CheckoutReply', bill.id, 'Reply',
        jsonb_build_object('command_id', event_id, 'succeeded', succeeded), schema_version => 1);
END $$;
