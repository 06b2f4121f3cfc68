-- What a relay calls to park events and to retry them.

CREATE FUNCTION outbox._held_aggregates(held uuid) RETURNS TABLE (aggregate_type text, aggregate_id text)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT outbox._leased_stream(held);
    SELECT aggregate_type, aggregate_id FROM outbox._holds;
END;

CREATE FUNCTION outbox._park(
    held uuid, positions bigint[], ids text[], aggregate_types text[], aggregate_ids text[], event_types text[],
    payloads text[], binary_payloads bytea[], header_objects text[], schema_versions bigint[], times timestamptz[]
) RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT outbox._lock_lease(held);
    WITH parked AS (
        INSERT INTO outbox._dead_letters (
            aggregate, position, id, aggregate_type, aggregate_id, event_type,
            payload, payload_bytes, headers, schema_version, created_at)
        SELECT outbox._aggregate_key(aggregate_type, aggregate_id), *
        FROM unnest(
            positions, ids, aggregate_types, aggregate_ids, event_types,
            payloads::json[], binary_payloads, header_objects::json[], schema_versions, times
        ) AS event (position, id, aggregate_type, aggregate_id)
        RETURNING aggregate, aggregate_type, aggregate_id
    )
    INSERT INTO outbox._holds SELECT DISTINCT * FROM parked ON CONFLICT DO NOTHING;
END;

-- Records why parked events failed, and holds their aggregates. It follows every _park(), and completes it.
CREATE FUNCTION outbox._blame(
    held uuid, positions bigint[], errors bytea[], modules text[], module_versions integer[], tries integer[]
) RETURNS void LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT outbox._lock_lease(held);
    UPDATE outbox._stream SET parked = greatest(parked, (SELECT max(position) FROM outbox._dead_letters));
    WITH blamed AS (
        UPDATE outbox._dead_letters AS letter
        SET error = outbox._message(failure.error), module = failure.module, module_version = failure.version,
            attempts = letter.attempts + failure.attempts,
            first_failed_at = coalesce(letter.first_failed_at, now()), last_failed_at = now()
        FROM unnest(positions, errors, modules, module_versions, tries) AS failure (position, error, module, version, attempts)
        WHERE letter.position = failure.position
        RETURNING aggregate
    )
    UPDATE outbox._holds SET state = 'held' WHERE state = 'taken' AND aggregate IN (SELECT aggregate FROM blamed);
END;

-- Releases what a broken module sent to the dead letters before the relay paused.
CREATE FUNCTION outbox._release(held uuid, positions bigint[]) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT outbox._lock_lease(held);
    SELECT outbox._retry(positions);
END;

-- The next round: the first events of released aggregates, in each aggregate's order.
CREATE FUNCTION outbox._take_retries(held uuid, max_events integer, max_bytes integer)
RETURNS TABLE (letter outbox._dead_letters, chain_version bigint)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    released bytea;
BEGIN
    IF (outbox._lock_lease(held)).paused THEN
        RETURN;
    END IF;
    FOR released IN SELECT aggregate FROM outbox._holds WHERE state <> 'held' LIMIT max_events LOOP
        UPDATE outbox._holds SET state = 'taken' WHERE aggregate = released;
        chain_version := outbox._chain_version();
        FOR letter IN SELECT * FROM outbox._dead_letters WHERE aggregate = released ORDER BY position LIMIT max_events LOOP
            RETURN NEXT;
            max_events := max_events - 1;
            max_bytes := max_bytes - octet_length(letter.aggregate_id) - coalesce(octet_length(letter.headers::text), 0)
                - coalesce(octet_length(letter.payload::text), octet_length(letter.payload_bytes), 0);
            IF max_events <= 0 OR max_bytes <= 0 THEN
                RETURN;
            END IF;
        END LOOP;
        IF NOT FOUND THEN
            DELETE FROM outbox._holds WHERE aggregate = released;
        END IF;
    END LOOP;
END $$;

-- Before the round commits in Kafka.
CREATE FUNCTION outbox._mark_round(held uuid, this_round uuid, positions bigint[]) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT outbox._lock_lease(held);
    UPDATE outbox._dead_letters SET round = this_round WHERE position = ANY (positions);
END;

-- After it.
CREATE FUNCTION outbox._finish_round(held uuid, this_round uuid) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
BEGIN ATOMIC
    SELECT outbox._lock_lease(held);
    DELETE FROM outbox._dead_letters WHERE round = this_round;
END;

GRANT EXECUTE ON FUNCTION
    outbox._held_aggregates, outbox._park, outbox._blame, outbox._release,
    outbox._take_retries, outbox._mark_round, outbox._finish_round
TO outbox_relay;
