-- An application's own outbox table as a source of events. adopt() runs with its caller's rights.

-- Chooses the rows once, so that exactly those that were emitted are marked or deleted. Returns their number.
CREATE FUNCTION outbox._backfill(relation regclass, condition text, ordering text, emit_sql text, tidy_sql text)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sent bigint;
BEGIN
    -- A volatile output column is computed after the sort.
    EXECUTE format(
        E'WITH _outbox_sent AS MATERIALIZED (
              SELECT tableoid AS _outbox_table, ctid AS _outbox_row, %s AS _outbox_event
              FROM %s AS new WHERE %s ORDER BY %s\n
          ) %s SELECT count(_outbox_event) FROM _outbox_sent',
        emit_sql, relation, condition, ordering,
        ', tidied AS (' || format(tidy_sql, coalesce(pg_partition_root(relation), relation))
            || ' WHERE (tableoid, ctid) IN (SELECT _outbox_table, _outbox_row FROM _outbox_sent))')
    INTO sent;
    RETURN sent;
END $$;

-- Runs the mapping on no row, with the rights that the trigger will have.
CREATE FUNCTION outbox._check_mapping(emit_sql text, condition text, sample anyelement) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('SELECT %s FROM (SELECT ($1).* LIMIT 0) AS new WHERE %s', emit_sql, condition) USING sample;
END $$;
ALTER FUNCTION outbox._check_mapping OWNER TO outbox_trigger;

CREATE FUNCTION outbox.adopt(
    relation regclass,
    id text DEFAULT NULL,
    aggregate_type text DEFAULT NULL,
    aggregate_id text DEFAULT NULL,
    event_type text DEFAULT NULL,
    payload text DEFAULT NULL,
    schema_version text DEFAULT NULL,
    headers jsonb DEFAULT NULL,
    headers_from text DEFAULT NULL,
    condition text DEFAULT NULL,
    backfill text DEFAULT NULL,
    backfill_order text DEFAULT NULL,
    mark text DEFAULT NULL,
    delete_rows boolean DEFAULT false,
    dry_run boolean DEFAULT false
) RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET row_security = off AS $$
DECLARE
    name name := 'table_' || replace(gen_random_uuid()::text, '-', '');
    emit_sql text;
    tidy_sql text;
    identity text;
    sent bigint := 0;
BEGIN
    IF dry_run IS NULL OR (mark IS NOT NULL AND delete_rows) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pass at most one of mark and delete_rows, and no NULL for dry_run';
    END IF;
    PERFORM outbox._check_source(relation);
    IF NOT dry_run THEN
        PERFORM outbox._lock_source(relation, backfill IS NOT NULL);
    END IF;

    id := outbox._mapping(relation, 'id', id, '{id, eventid, messageid, uuid}');
    aggregate_type := outbox._mapping(relation, 'aggregate_type', aggregate_type, '{aggregatetype, aggregatename, entitytype}');
    aggregate_id := outbox._mapping(relation, 'aggregate_id', aggregate_id, '{aggregateid, aggregatekey, entityid}');
    event_type := outbox._mapping(relation, 'event_type', event_type, '{type, eventtype, eventname, messagetype}');
    payload := outbox._mapping(relation, 'payload', payload, '{payload, eventpayload, eventdata, data, body, content}');
    schema_version := outbox._mapping(relation, 'schema_version', coalesce(schema_version, 'NULL'));
    condition := outbox._mapping(relation, 'condition', coalesce(condition, 'true'));
    emit_sql := format('outbox._emit_adopted(%s::text, %s::text, %s::text, %s::text, %s, %s, %s::bigint)',
        id, aggregate_type, aggregate_id, event_type, outbox._payload_sql(relation, payload),
        outbox._headers_sql(relation, headers, headers_from), schema_version);
    tidy_sql := CASE
        WHEN mark IS NOT NULL THEN 'UPDATE %s SET ' || replace(mark, '%', '%%') || E'\n'
        WHEN delete_rows THEN 'DELETE FROM %s'
    END;

    -- A mistake must show now, not in the application's next INSERT.
    PERFORM outbox._rehearse('Rehearsal', headers);
    EXECUTE format('SELECT outbox._check_mapping($1, $2, NULL::%s)', (SELECT reltype::regtype FROM pg_class WHERE oid = relation))
    USING emit_sql, condition;
    IF tidy_sql IS NOT NULL THEN
        EXECUTE 'EXPLAIN ' || format(tidy_sql, relation) || ' WHERE false';
    END IF;
    RAISE NOTICE '%', replace(format('%s: id is %s, aggregate_type %s, aggregate_id %s, event_type %s, payload %s',
        relation, id, aggregate_type, aggregate_id, event_type, payload), E'\n', '');

    IF backfill IS NOT NULL THEN
        sent := outbox._backfill(
            relation, format('%s AND %s', condition, outbox._mapping(relation, 'backfill', backfill)),
            coalesce(backfill_order, outbox._backfill_order(relation, id)),
            CASE WHEN dry_run THEN 'true' ELSE emit_sql END, CASE WHEN NOT dry_run THEN tidy_sql END);
    END IF;
    IF dry_run THEN
        RETURN sent;
    END IF;

    IF tidy_sql IS NOT NULL THEN
        PERFORM outbox._create_tidier(name, tidy_sql, outbox._moves_rows(relation, mark), outbox._owner(relation));
    END IF;
    IF (SELECT relkind = 'p' FROM pg_class WHERE oid = relation) THEN
        identity := format('ROW(%s, %s, %s, %s)::text', id, aggregate_type, aggregate_id, event_type);
    END IF;
    PERFORM outbox._create_adopter(name,
        outbox._adopter_body(emit_sql, condition, identity, CASE WHEN tidy_sql IS NOT NULL THEN name END),
        outbox._owner(relation));
    -- The argument lists the columns that must stay. A word in a literal may add one too many, which is the safe side.
    EXECUTE format(
        'CREATE OR REPLACE TRIGGER _outbox_adopt AFTER %s ON %s FOR EACH ROW EXECUTE FUNCTION outbox_adopted.%I(%L)',
        CASE WHEN identity IS NULL THEN 'INSERT' ELSE 'INSERT OR DELETE' END,
        relation, name, outbox._columns_in(relation, concat_ws(' ', emit_sql, condition, mark)));
    PERFORM outbox._drop_unused_adopters();
    RETURN sent;
END $$;
COMMENT ON FUNCTION outbox.adopt IS
    'Makes an event of each row inserted into an existing outbox table. Returns how many old rows it sent first.';

CREATE FUNCTION outbox.unadopt(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM outbox._drop_trigger(relation, '_outbox_adopt', 'adopted');
    PERFORM outbox._drop_unused_adopters();
END $$;
COMMENT ON FUNCTION outbox.unadopt IS 'Undoes outbox.adopt().';

-- After an ALTER TABLE.
CREATE FUNCTION outbox._follow_adoption(adoption pg_trigger) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    gone text[] := outbox._lacking((outbox._trigger_arguments(adoption.tgargs))[1]::text[], outbox._columns(adoption.tgrelid));
    remedy constant text := 'In one transaction, call outbox.unadopt(), alter the table, and call outbox.adopt() again.';
BEGIN
    IF gone <> '{}' THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('the events of %s need the column %s', adoption.tgrelid::regclass, outbox._listed(gone)),
            HINT = remedy;
    END IF;
    IF EXISTS (
        SELECT FROM pg_proc AS adopter JOIN pg_proc AS tidier USING (proname, pronamespace)
        WHERE adopter.oid = adoption.tgfoid AND tidier.pronargs = 2 AND tidier.proowner <> outbox._owner(adoption.tgrelid)
    ) THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('the rows of %s are marked or deleted with its owner''s rights', adoption.tgrelid::regclass),
            HINT = remedy;
    END IF;
    -- Changes nothing, but has every session plan it again for the columns' new types.
    EXECUTE format('ALTER FUNCTION %s VOLATILE', adoption.tgfoid::regprocedure);
END $$;

GRANT EXECUTE ON FUNCTION outbox._backfill, outbox._check_mapping, outbox.adopt, outbox.unadopt TO outbox_admin;
