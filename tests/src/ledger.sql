CREATE SCHEMA ledger;

CREATE TABLE ledger.aggregates (type text, id text, PRIMARY KEY (type, id));

-- `entry` is drawn under the aggregate's row lock, so within an aggregate it follows commit order.
CREATE TABLE ledger.events (
    entry bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text NOT NULL,
    aggregate_type text NOT NULL,
    aggregate_id text NOT NULL,
    digest bigint NOT NULL
);

CREATE PROCEDURE ledger.lock(aggregate_type text, aggregate_id text) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger.aggregates VALUES (aggregate_type, aggregate_id) ON CONFLICT DO NOTHING;
    PERFORM FROM ledger.aggregates WHERE type = aggregate_type AND id = aggregate_id FOR UPDATE;
END $$;

CREATE FUNCTION ledger.emit(
    aggregate_type text, aggregate_id text, event_type text, payload text,
    as_bytes boolean DEFAULT false, lock_first boolean DEFAULT true
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    event_id text;
    content bytea := convert_to(concat_ws(E'\n', aggregate_type, aggregate_id, event_type, payload, ''), 'UTF8');
BEGIN
    IF lock_first THEN
        CALL ledger.lock(aggregate_type, aggregate_id);
    END IF;
    IF as_bytes THEN
        event_id := outbox.emit(aggregate_type, aggregate_id, event_type, convert_to(payload, 'UTF8'));
    ELSE
        event_id := outbox.emit(aggregate_type, aggregate_id, event_type, payload);
    END IF;
    IF NOT lock_first THEN
        CALL ledger.lock(aggregate_type, aggregate_id);
    END IF;
    INSERT INTO ledger.events (id, aggregate_type, aggregate_id, digest)
    VALUES (event_id, aggregate_type, aggregate_id, ('x' || left(md5(content), 16))::bit(64)::bigint);
    RETURN event_id;
END $$;
