-- An event for each changed row. The settings are the trigger's own arguments, so they go wherever the table's
-- definition goes, and a restore, which makes triggers after it has loaded the rows, emits nothing.

CREATE FUNCTION outbox._default_aggregate_type(relation regclass) RETURNS text LANGUAGE sql STABLE
RETURN (SELECT relname FROM pg_class WHERE oid = coalesce(pg_partition_root(relation), relation));

CREATE FUNCTION outbox._primary_key(relation regclass) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key text[] := array(
        SELECT attname FROM pg_constraint, unnest(conkey) WITH ORDINALITY AS part (number, place), pg_attribute
        WHERE conrelid = relation AND contype = 'p' AND attrelid = relation AND attnum = number ORDER BY place);
BEGIN
    IF key = '{}' THEN
        RAISE invalid_table_definition USING
            MESSAGE = format('%s has no primary key', relation),
            HINT = 'Name the columns that identify a row, as in key => ''{order_id}''.';
    END IF;
    RETURN key;
END $$;

-- One column gives its value. Several, or one that is NULL or empty, give a JSON array.
CREATE FUNCTION outbox._row_key(image jsonb, key text[]) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    parts jsonb := '[]';
    name text;
BEGIN
    IF cardinality(key) = 1 AND image ->> key[1] <> '' THEN
        RETURN image ->> key[1];
    END IF;
    FOREACH name IN ARRAY key LOOP
        parts := parts || jsonb_build_array(image -> name);
    END LOOP;
    RETURN parts;
END $$;

CREATE FUNCTION outbox._emit_change(aggregate_type text, key text, op text, before jsonb, after jsonb) RETURNS text
LANGUAGE sql
RETURN outbox.emit(
    aggregate_type, key, op, jsonb_build_object('op', op, 'before', before, 'after', after), outbox._trace_headers());

-- Arguments, all optional: the aggregate type, the key's columns, the excluded columns, whether a tombstone follows a
-- delete, and the former names of excluded columns, which stay excluded should they come back.
CREATE FUNCTION outbox.emit_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    aggregate_type text := coalesce(TG_ARGV[0], outbox._default_aggregate_type(TG_RELID));
    key text[] := coalesce(TG_ARGV[1]::text[], outbox._primary_key(TG_RELID));
    exclude text[] := coalesce(TG_ARGV[2], '{}');
    hidden text[] := exclude || TG_ARGV[4]::text[];
    before jsonb;
    after jsonb;
    old_key text;
    new_key text;
    -- An assignment is evaluated without starting a query, which PERFORM would do.
    event_id text;
BEGIN
    IF TG_WHEN <> 'AFTER' OR TG_LEVEL <> 'ROW' THEN
        RAISE trigger_protocol_violated USING
            MESSAGE = 'outbox.emit_row() must be fired AFTER, FOR EACH ROW',
            HINT = 'outbox.capture() makes such a trigger.';
    END IF;
    IF TG_OP <> 'INSERT' THEN
        before := outbox._to_jsonb(OLD);
    END IF;
    IF TG_OP <> 'DELETE' THEN
        after := outbox._to_jsonb(NEW);
    END IF;
    IF NOT coalesce(after, before) ?& (key || exclude) THEN
        RAISE undefined_column USING
            MESSAGE = format('the trigger %I on %s names a column that is gone', TG_NAME, TG_RELID::regclass),
            DETAIL = format('It lacks %s, so an event could have a wrong key or show excluded data.', outbox._listed(
                outbox._lacking(key || exclude, array(SELECT jsonb_object_keys(coalesce(after, before)))))),
            HINT = 'Make the trigger again with the present names.';
    END IF;
    old_key := outbox._row_key(before, key);
    new_key := outbox._row_key(after, key);
    before := before - hidden;
    after := after - hidden;

    IF old_key = new_key THEN
        -- As jsonb, 1.0 equals 1.00.
        IF before <> after OR before::text <> after::text THEN
            event_id := outbox._emit_change(aggregate_type, new_key, 'update', before, after);
        END IF;
        RETURN NULL;
    END IF;
    IF old_key IS NOT NULL THEN
        event_id := outbox._emit_change(aggregate_type, old_key, 'delete', before, NULL);
        IF TG_ARGV[3]::boolean THEN
            event_id := outbox.emit_tombstone(aggregate_type, old_key, 'tombstone', outbox._trace_headers());
        END IF;
    END IF;
    IF new_key IS NOT NULL THEN
        event_id := outbox._emit_change(aggregate_type, new_key, 'insert', NULL, after);
    END IF;
    RETURN NULL;
END $$;
ALTER FUNCTION outbox.emit_row OWNER TO outbox_trigger;
COMMENT ON FUNCTION outbox.emit_row IS 'The row trigger that outbox.capture() puts on a table.';

-- The row is printed with the trigger's rights, not with those of whoever asked for the snapshot.
CREATE FUNCTION outbox._emit_existing(aggregate_type text, key text[], exclude text[], existing anyelement) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    image jsonb := outbox._to_jsonb(existing);
BEGIN
    RETURN outbox._emit_change(aggregate_type, outbox._row_key(image, key), 'snapshot', NULL, image - exclude);
END $$;
ALTER FUNCTION outbox._emit_existing OWNER TO outbox_trigger;

-- Triggers fire in the order of their names. This one comes early, before another can change the row again.
CREATE FUNCTION outbox._put_capture(
    relation regclass, aggregate_type text, key text[], exclude text[], tombstone boolean, former text[]
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE TRIGGER _outbox_capture AFTER INSERT OR UPDATE OR DELETE ON %s
         FOR EACH ROW EXECUTE FUNCTION outbox.emit_row(%L, %L, %L, %L, %L)',
        relation, aggregate_type, key, exclude, tombstone::text, former);
END $$;

CREATE FUNCTION outbox.capture(
    relation regclass,
    aggregate_type text DEFAULT NULL,
    key text[] DEFAULT NULL,
    exclude text[] DEFAULT '{}',
    snapshot boolean DEFAULT false,
    tombstone boolean DEFAULT false
) RETURNS bigint
-- A policy that would hide rows from the snapshot is an error.
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    unknown text[];
    emitted bigint := 0;
BEGIN
    PERFORM outbox._check_source(relation);
    PERFORM outbox._lock_source(relation, snapshot);
    aggregate_type := coalesce(aggregate_type, outbox._default_aggregate_type(relation));
    key := array(SELECT unnest(coalesce(key, outbox._primary_key(relation))));
    exclude := array(SELECT unnest(exclude));
    unknown := outbox._lacking(key || exclude, outbox._columns(relation));
    IF unknown <> '{}' THEN
        RAISE undefined_column USING
            MESSAGE = format('%s has no column %s', relation, outbox._listed(unknown)),
            DETAIL = format('Its columns are %s.', outbox._listed(outbox._columns(relation))),
            HINT = 'Letter case counts.';
    END IF;
    IF key = '{}' OR key && exclude THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'the key needs at least one column, and none that is excluded',
            DETAIL = 'Every record shows its key.';
    END IF;
    IF (SELECT relkind = 'p' FROM pg_class WHERE oid = relation)
        AND NOT has_function_privilege(outbox._owner(relation), 'outbox.emit_row()', 'EXECUTE')
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('the owner of %s could no longer add partitions', relation),
            DETAIL = 'Each new partition gets a copy of the trigger, which takes the right to emit.',
            HINT = format('Run GRANT outbox_emitter TO %s.', outbox._owner(relation));
    END IF;
    PERFORM outbox._rehearse(aggregate_type, NULL);
    PERFORM outbox._put_capture(relation, aggregate_type, key, exclude, coalesce(tombstone, false), '{}');
    IF snapshot THEN
        EXECUTE format('SELECT count(outbox._emit_existing($1, $2, $3, source.*)) FROM %s AS source', relation)
        INTO emitted USING aggregate_type, key, exclude;
    END IF;
    RETURN emitted;
END $$;
COMMENT ON FUNCTION outbox.capture IS
    'Emits an event for each row that changes in a table. Returns how many existing rows the snapshot emitted.';

CREATE FUNCTION outbox.uncapture(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._drop_trigger(relation, '_outbox_capture', 'captured');
END $$;
COMMENT ON FUNCTION outbox.uncapture IS 'Undoes outbox.capture().';

-- After an ALTER TABLE. `renamed_to` is the new name if it renamed a column, which is then the one that is missing.
CREATE FUNCTION outbox._follow_capture(capture pg_trigger, renamed_to text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relation regclass := capture.tgrelid;
    arguments text[] := outbox._trigger_arguments(capture.tgargs);
    key text[] := arguments[2];
    exclude text[] := arguments[3];
    gone text[] := outbox._lacking(key || exclude, outbox._columns(relation));
    former text[] := arguments[5]::text[] || outbox._lacking(gone, key);
BEGIN
    IF gone = '{}' THEN
        RETURN;
    ELSIF renamed_to IS NOT NULL AND gone <@ gone[:1] THEN
        key := array_replace(key, gone[1], renamed_to);
        exclude := array_replace(exclude, gone[1], renamed_to);
    ELSIF renamed_to IS NOT NULL OR key && gone THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('the events of %s need the column %s', relation, outbox._listed(gone)),
            DETAIL = format('Their key is %s.', outbox._listed(key)),
            HINT = 'First call outbox.capture() with another key, or outbox.uncapture().';
    END IF;
    PERFORM outbox._put_capture(relation, arguments[1], key, outbox._lacking(exclude, gone), arguments[4]::boolean, former);
    IF capture.tgenabled <> 'O' THEN
        EXECUTE format('ALTER TABLE %s %s TRIGGER _outbox_capture', relation,
            CASE capture.tgenabled WHEN 'A' THEN 'ENABLE ALWAYS' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'DISABLE' END);
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION outbox._default_aggregate_type, outbox._primary_key TO outbox_trigger, outbox_admin;
GRANT EXECUTE ON FUNCTION outbox._row_key, outbox._emit_change TO outbox_trigger;
-- PostgreSQL checks this right when a trigger is made, not when it fires.
GRANT EXECUTE ON FUNCTION outbox.emit_row TO outbox_emitter, outbox_admin;
GRANT EXECUTE ON FUNCTION outbox._emit_existing, outbox._put_capture, outbox.capture, outbox.uncapture TO outbox_admin;
