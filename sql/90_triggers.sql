-- What captured and adopted tables share.
--
-- Their triggers emit with a definer's rights, so that a writer needs no grant. Printing a row may call casts that
-- the table's owner wrote, so that definer is no superuser but a role that has no members and can only emit.
DO $$
BEGIN
    CREATE ROLE outbox_trigger;
EXCEPTION WHEN duplicate_object OR unique_violation THEN
    NULL;
END $$;

GRANT USAGE ON SCHEMA outbox TO outbox_trigger;
GRANT EXECUTE ON FUNCTION
    outbox.emit(text, anycompatible, text, json, outbox.anytext, bigint, outbox.anytext),
    outbox.emit(text, anycompatible, text, jsonb, outbox.anytext, bigint, outbox.anytext),
    outbox._anytext_in,
    outbox.emit_bytes,
    outbox.emit_tombstone
TO outbox_trigger;

-- That role owns the functions that run as it, so such a cast could otherwise alter, grant or drop them.
CREATE FUNCTION outbox._refuse_trigger_ddl() RETURNS event_trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_user = 'outbox_trigger' THEN
        RAISE insufficient_privilege USING MESSAGE = format('the role outbox_trigger may only emit, and not run %s', TG_TAG);
    END IF;
END $$;

CREATE EVENT TRIGGER outbox_trigger_ddl ON ddl_command_start EXECUTE FUNCTION outbox._refuse_trigger_ddl();
ALTER EVENT TRIGGER outbox_trigger_ddl ENABLE ALWAYS;

-- The same for every session, or one row could get two keys.
CREATE FUNCTION outbox._to_jsonb(value anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE STRICT
SET TimeZone = 'UTC' SET DateStyle = 'ISO' SET IntervalStyle = 'iso_8601' SET bytea_output = 'hex'
SET extra_float_digits = 1 SET lc_monetary = 'C'
AS $$
BEGIN
    RETURN pg_catalog.to_jsonb(value);
END $$;

CREATE FUNCTION outbox._traceparent() RETURNS text LANGUAGE sql STABLE
RETURN nullif(current_setting('outbox.traceparent', true), '');

CREATE FUNCTION outbox._trace_headers() RETURNS jsonb LANGUAGE sql STABLE
RETURN CASE WHEN outbox._traceparent() IS NOT NULL THEN jsonb_build_object('traceparent', outbox._traceparent()) END;

CREATE FUNCTION outbox._columns(relation regclass) RETURNS text[] LANGUAGE sql STABLE
RETURN array(
    SELECT attname::text FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum);

-- Those of `names` that are not among `present`, in their order.
CREATE FUNCTION outbox._lacking(names text[], present text[]) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN array(SELECT name FROM unnest(names) AS name WHERE (name = ANY (present)) IS NOT TRUE);

CREATE FUNCTION outbox._listed(names text[]) RETURNS text LANGUAGE sql IMMUTABLE
RETURN (SELECT string_agg(coalesce('"' || name || '"', 'NULL'), ', ') FROM unnest(names) AS name);

CREATE FUNCTION outbox._owner(relation regclass) RETURNS regrole LANGUAGE sql STABLE
RETURN (SELECT relowner FROM pg_class WHERE oid = relation);

CREATE FUNCTION outbox._trigger_arguments(packed bytea) RETURNS text[] LANGUAGE sql STABLE
RETURN array(
    SELECT convert_from(decode(parts[1], 'hex'), getdatabaseencoding())
    FROM regexp_matches(encode(packed, 'hex'), '((?:[^0].|0[^0])*)00', 'g') AS parts);

-- A row trigger must see every change to the table.
CREATE FUNCTION outbox._check_source(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    class pg_class := (SELECT c FROM pg_class AS c WHERE oid = relation);
BEGIN
    IF (class.relkind IN ('r', 'p') AND class.relnamespace <> 'outbox'::regnamespace) IS NOT TRUE THEN
        RAISE wrong_object_type USING
            MESSAGE = format('%s is not a table of the application', coalesce(relation::text, 'NULL')),
            HINT = 'Name an ordinary or partitioned table outside the schema "outbox".';
    END IF;
    IF class.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = relation) THEN
        RAISE feature_not_supported USING
            MESSAGE = format('other tables inherit from %s', relation),
            DETAIL = 'A trigger on it would miss their rows.',
            HINT = 'Name each of those tables instead, or use declarative partitioning.';
    END IF;
END $$;

-- Keeps writers out until the caller commits, so that their events follow those of the existing rows.
CREATE FUNCTION outbox._lock_source(relation regclass, reads_rows boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF reads_rows AND current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE invalid_transaction_state USING
            MESSAGE = 'existing rows can be sent only under READ COMMITTED',
            DETAIL = 'This transaction would not see the rows committed since it began.',
            HINT = 'Call it after BEGIN ISOLATION LEVEL READ COMMITTED.';
    END IF;
    -- EXCLUSIVE also waits for a poller that has claimed rows with FOR UPDATE. It lets plain reads through.
    EXECUTE format('LOCK TABLE %s IN EXCLUSIVE MODE', relation);
END $$;

CREATE FUNCTION outbox._drop_trigger(relation regclass, name name, state text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgname = name) THEN
        RAISE undefined_object USING MESSAGE = format('%s is not %s', coalesce(relation::text, 'NULL'), state);
    END IF;
    EXECUTE format('DROP TRIGGER %I ON %s', name, relation);
END $$;

-- Raises now what emit() would raise at the application's next write, and leaves no event.
CREATE FUNCTION outbox._rehearse(aggregate_type text, headers jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox.emit_tombstone(aggregate_type, 0, 'Rehearsal', headers);
    RAISE SQLSTATE 'OB000';
EXCEPTION WHEN SQLSTATE 'OB000' THEN
    NULL;
END $$;

GRANT EXECUTE ON FUNCTION
    outbox._to_jsonb, outbox._traceparent, outbox._trace_headers, outbox._lacking, outbox._listed
TO outbox_trigger, outbox_admin;
GRANT EXECUTE ON FUNCTION
    outbox._columns, outbox._owner, outbox._check_source, outbox._lock_source, outbox._drop_trigger, outbox._rehearse
TO outbox_admin;
