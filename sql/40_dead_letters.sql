-- An index entry has a size limit and an aggregate's id has none. A type holds no colon.
CREATE FUNCTION outbox._aggregate_key(aggregate_type text, aggregate_id text) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(convert_to(aggregate_type || ':' || aggregate_id, 'UTF8'));

-- The aggregates that have dead letters. An operator releases one, and the relay takes it for a
-- retry. If that fails it is held again, unless it was released anew in the meantime.
CREATE TABLE outbox._holds (
    aggregate      bytea PRIMARY KEY,
    aggregate_type text NOT NULL,
    aggregate_id   text NOT NULL,
    state          text NOT NULL DEFAULT 'held' CHECK (state IN ('held', 'released', 'taken'))
);
CREATE INDEX ON outbox._holds (aggregate) WHERE state <> 'held';
SELECT pg_extension_config_dump('outbox._holds', '');

-- Rows past the acknowledgement are provisional: a relay that resumes before them deletes them.
CREATE TABLE outbox._dead_letters (
    position        bigint PRIMARY KEY,
    aggregate       bytea NOT NULL,
    id              text NOT NULL,
    aggregate_type  text NOT NULL,
    aggregate_id    text NOT NULL,
    event_type      text NOT NULL,
    payload         json,
    payload_bytes   bytea,
    headers         json,
    schema_version  bigint,
    created_at      timestamptz NOT NULL,
    -- NULL for an event that only waits behind another.
    error           text,
    module          text,
    module_version  integer,
    attempts        integer NOT NULL DEFAULT 0,
    first_failed_at timestamptz,
    last_failed_at  timestamptz,
    -- The retry round that sent it. Kafka's cursor says whether that round committed.
    round           uuid
);
CREATE INDEX ON outbox._dead_letters (aggregate, position);
CREATE INDEX ON outbox._dead_letters (round) WHERE round IS NOT NULL;
CREATE INDEX ON outbox._dead_letters (position) WHERE error IS NOT NULL;
SELECT pg_extension_config_dump('outbox._dead_letters', '');

-- Keeps a discarded event from passing for delivered, for as long as outbox.events has it.
CREATE TABLE outbox._discarded (
    position     bigint,
    aggregate    bytea NOT NULL,
    id           text NOT NULL,
    created_at   timestamptz NOT NULL,
    headers      json,
    error        text,
    discarded_at timestamptz DEFAULT clock_timestamp(),
    PRIMARY KEY (discarded_at, position)
);
CREATE INDEX ON outbox._discarded (aggregate);
SELECT pg_extension_config_dump('outbox._discarded', '');

CREATE VIEW outbox.dead_letters AS
SELECT id, aggregate_type, aggregate_id, event_type,
    CASE
        WHEN (SELECT state FROM outbox._holds AS hold WHERE hold.aggregate = letter.aggregate) <> 'held' THEN 'retrying'
        WHEN error IS NULL THEN 'held'
        ELSE 'dead'
    END AS state,
    error, module, module_version, attempts, first_failed_at, last_failed_at,
    payload, payload_bytes, headers, schema_version, created_at, position
FROM outbox._dead_letters AS letter
WHERE position <= (SELECT max(acknowledged) FROM outbox._stream);

COMMENT ON VIEW outbox.dead_letters IS 'Events that failed, and later events of their aggregates, held behind them.';

-- The dead letters that an operator named. A held event counts only when named by its id.
CREATE FUNCTION outbox._choose_dead_letters(id text, aggregate_type text, aggregate_id text) RETURNS bigint[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
#variable_conflict use_variable
BEGIN
    IF id IS NULL AND (aggregate_type IS NULL OR aggregate_id IS NULL) THEN
        RAISE 'a dead letter''s id or aggregate must not be NULL' USING
            ERRCODE = 'null_value_not_allowed',
            HINT = 'Pass an id, or an aggregate''s type and id, or no argument for all dead letters.';
    END IF;
    RETURN array(
        SELECT position FROM outbox.dead_letters AS letter
        WHERE letter.id = id
            OR (letter.aggregate_type = aggregate_type AND letter.aggregate_id = aggregate_id AND error IS NOT NULL));
END $$;

CREATE FUNCTION outbox._all_dead_letters() RETURNS bigint[] LANGUAGE sql STABLE
RETURN array(SELECT position FROM outbox.dead_letters WHERE error IS NOT NULL);

CREATE FUNCTION outbox._retry(positions bigint[]) RETURNS bigint LANGUAGE sql
BEGIN ATOMIC
    UPDATE outbox._holds SET state = 'released'
    WHERE aggregate IN (SELECT aggregate FROM outbox._dead_letters WHERE position = ANY (positions));
    SELECT cardinality(positions);
END;

CREATE FUNCTION outbox._discard(positions bigint[]) RETURNS bigint LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO outbox._discarded
    SELECT position, aggregate, id, created_at, headers, error FROM outbox._dead_letters WHERE position = ANY (positions);
    SELECT outbox._retry(array(
        SELECT position FROM outbox._dead_letters WHERE position = ANY (positions) AND error IS NOT NULL));
    DELETE FROM outbox._dead_letters WHERE position = ANY (positions);
    SELECT cardinality(positions);
END;

-- Overloads and not defaults, so that a NULL from a query that found nothing does not mean "all".
DO $$
DECLARE
    verb text;
    parameters text;
    chosen text;
BEGIN
    FOR verb, parameters, chosen IN
        SELECT * FROM unnest('{retry, discard}'::text[]), (VALUES
            ('', 'outbox._all_dead_letters()'),
            ('id outbox.anytext', 'outbox._choose_dead_letters(id::text, NULL, NULL)'),
            ('aggregate_type text, aggregate_id outbox.anytext',
                'outbox._choose_dead_letters(NULL, aggregate_type, aggregate_id::text)')
        ) AS overloads
    LOOP
        EXECUTE format($sql$
            CREATE FUNCTION outbox.%1$s_dead_letters(%2$s) RETURNS bigint
            LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp RETURN outbox._%1$s(%3$s);
            GRANT EXECUTE ON FUNCTION outbox.%1$s_dead_letters(%2$s) TO outbox_admin;
        $sql$, verb, parameters, chosen);
    END LOOP;
END $$;

GRANT SELECT ON outbox.dead_letters TO outbox_admin;
