-- The inbox: which events each consumer has handled.

CREATE FUNCTION outbox._claim_retention_seconds() RETURNS integer LANGUAGE c STABLE
AS 'MODULE_PATHNAME', 'claim_retention_seconds_wrapper';

-- One table and not partitions by time, since the key must be unique across the whole window.
-- Ids are not hashed, so that those that grow with time keep to the end of the index.
CREATE TABLE outbox._claims (
    consumer   text COLLATE "C",
    event_id   text COLLATE "C",
    claimed_at timestamptz NOT NULL,
    PRIMARY KEY (consumer, event_id)
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX ON outbox._claims (claimed_at);
SELECT pg_extension_config_dump('outbox._claims', '');

CREATE VIEW outbox.claims AS SELECT consumer, event_id, claimed_at FROM outbox._claims;
COMMENT ON VIEW outbox.claims IS 'The ids that outbox.claim() remembers. One of over 200 characters ends in a digest.';

-- An index entry has a size limit and an id has none. A shortened id is longer than any that is kept whole.
CREATE FUNCTION outbox._claim_key(event_id text) RETURNS text LANGUAGE sql STABLE
RETURN CASE
    WHEN length(event_id) <= 200 THEN event_id
    ELSE left(event_id, 200) || '#' || encode(sha256(convert_to(event_id, 'UTF8')), 'hex')
END;

CREATE FUNCTION outbox.claim(consumer text, event_id outbox.anytext) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM outbox._require_text('consumer', consumer, 200), outbox._require_text('event_id', event_id::text, NULL);
    INSERT INTO outbox._claims VALUES (consumer, outbox._claim_key(event_id::text), statement_timestamp())
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

CREATE FUNCTION outbox.release_claim(consumer text, event_id outbox.anytext) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
#variable_conflict use_variable
BEGIN
    PERFORM outbox._require_text('consumer', consumer, 200), outbox._require_text('event_id', event_id::text, NULL);
    DELETE FROM outbox._claims AS claim
    WHERE claim.consumer = consumer AND claim.event_id = outbox._claim_key(event_id::text);
    RETURN FOUND;
END $$;

CREATE FUNCTION outbox.release_claims(
    consumer text, since timestamptz DEFAULT '-infinity', until timestamptz DEFAULT 'infinity', OUT released bigint
) LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
#variable_conflict use_variable
BEGIN
    PERFORM outbox._require_text('consumer', consumer, 200),
        outbox._require_text('since', since::text, NULL), outbox._require_text('until', until::text, NULL);
    DELETE FROM outbox._claims AS claim WHERE claim.consumer = consumer AND claimed_at >= since AND claimed_at < until;
    GET DIAGNOSTICS released = ROW_COUNT;
END $$;

-- Runs as its caller: the source may be a view, which could run anything.
CREATE FUNCTION outbox.import_claims(
    consumer text, source regclass, id_column text, time_column text DEFAULT NULL, OUT imported bigint
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM outbox._require_text('consumer', consumer, 200),
        outbox._require_text('source', source::text, NULL), outbox._require_text('id_column', id_column, NULL);
    EXECUTE format($sql$
        INSERT INTO outbox._claims
        SELECT $1, outbox._claim_key(source.%2$I::text) COLLATE "C", max(least(%3$s::timestamptz, now()))
        FROM %1$s AS source WHERE source.%2$I::text <> '' GROUP BY 2 ORDER BY 2
        ON CONFLICT DO NOTHING
    $sql$, source, id_column, coalesce('source.' || quote_ident(time_column), 'NULL')) USING consumer;
    GET DIAGNOSTICS imported = ROW_COUNT;
END $$;

-- One step. It waits for no lock: what is busy now goes in a later one.
CREATE FUNCTION outbox.expire_claims(max_claims integer DEFAULT 10000, OUT expired bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET lock_timeout = '1ms' SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
AS $$
DECLARE
    cutoff timestamptz := statement_timestamp() - outbox._claim_retention_seconds() * interval '1 second';
BEGIN
    DELETE FROM outbox._claims WHERE ctid = ANY (array(
        SELECT ctid FROM outbox._claims WHERE claimed_at < cutoff
        ORDER BY claimed_at LIMIT max_claims FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS expired = ROW_COUNT;
EXCEPTION WHEN lock_not_available THEN
    expired := 0;
END $$;

GRANT EXECUTE ON FUNCTION outbox.claim, outbox.expire_claims TO outbox_emitter, outbox_admin;
GRANT EXECUTE ON FUNCTION
    outbox.release_claim, outbox.release_claims, outbox.import_claims, outbox._require_text, outbox._claim_key
TO outbox_admin;
GRANT INSERT ON outbox._claims TO outbox_admin;
GRANT SELECT ON outbox.claims TO outbox_admin;
