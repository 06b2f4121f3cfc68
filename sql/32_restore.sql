-- A restore runs CREATE EXTENSION and then loads another installation's tables, in any order.
-- Until it ends, events would look undelivered or missing. Each installation leaves a marker, a
-- materialized view, because a restore refreshes those after everything else.

-- This database's own installation. It is not dumped.
CREATE TABLE outbox._installation (number bigint PRIMARY KEY);

CREATE FUNCTION outbox._foreign_markers() RETURNS TABLE (marker oid, populated boolean) LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT oid, relispopulated FROM pg_class
    WHERE relname LIKE '\_installed\_%' AND relkind = 'm' AND relnamespace = 'outbox'::regnamespace
        AND relname <> (SELECT '_installed_' || number FROM outbox._installation);
END;

-- Adopts a finished restore. Returns false while one is under way.
CREATE FUNCTION outbox._settle() RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own bigint;
    restored regclass;
    is_over boolean;
BEGIN
    IF NOT EXISTS (SELECT FROM outbox._foreign_markers()) THEN
        RETURN true;
    END IF;
    SELECT number INTO own FROM outbox._installation;
    -- A schema-only restore refreshes its marker before any data, or never. Data may yet follow, so
    -- there only the first event shows that it is over.
    IF pg_relation_size(format('outbox.events_%s', own)) = 0 THEN
        FOR restored, is_over IN SELECT * FROM outbox._foreign_markers() LOOP
            IF is_over THEN
                EXECUTE format('SELECT follows_data FROM %s', restored) INTO is_over;
            END IF;
            IF NOT is_over THEN
                RETURN false;
            END IF;
        END LOOP;
    END IF;
    FOR restored IN SELECT marker FROM outbox._foreign_markers() LOOP
        EXECUTE format('DROP MATERIALIZED VIEW %s', restored);
    END LOOP;
    DELETE FROM outbox._stream WHERE installation = own AND EXISTS (SELECT FROM outbox._stream WHERE installation <> own);
    UPDATE outbox._stream SET installation = own, lease = NULL, problem = NULL;
    -- Partitions that came without their rows in _segments would never be dropped.
    INSERT INTO outbox._segments (number, stamp_floor)
    SELECT substring(relname FROM '^events_(\d+)$')::bigint, 0 FROM pg_inherits JOIN pg_class ON oid = inhrelid
    WHERE inhparent = 'outbox.events'::regclass AND relname ~ '^events_\d+$'
    ON CONFLICT DO NOTHING;
    PERFORM outbox._add_segment();
    RETURN true;
END $$;
