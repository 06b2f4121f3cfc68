-- An application's own outbox table as a source of events.
--
-- adopt() runs with its caller's rights and writes the mapping into a trigger function of the table's own, so that
-- its plan is cached and pg_dump takes it along. That function runs as outbox_trigger. A second one, which marks or
-- deletes the row, runs as the table's owner.

CREATE SCHEMA outbox_adopted AUTHORIZATION outbox_admin;
GRANT USAGE ON SCHEMA outbox_adopted TO outbox_trigger;

-- The columns with one of these names, whatever their case and underscores.
CREATE FUNCTION outbox._columns_like(relation regclass, names text[]) RETURNS text[] LANGUAGE sql STABLE
RETURN array(SELECT name FROM unnest(outbox._columns(relation)) AS name WHERE replace(lower(name), '_', '') = ANY (names));

-- The columns that some SQL may name.
CREATE FUNCTION outbox._columns_in(relation regclass, sql text) RETURNS text[] LANGUAGE sql STABLE
RETURN array(
    SELECT name FROM unnest(outbox._columns(relation)) AS name
    WHERE name = ANY (regexp_split_to_array(lower(sql), '[^\w$]+')) OR strpos(sql, '"' || replace(name, '"', '""') || '"') > 0);

-- The SQL for one part of an event: the given column or expression, or else the one column with a usual name.
CREATE FUNCTION outbox._mapping(relation regclass, part text, given text, usual text[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    candidates text[] := outbox._columns_like(relation, usual);
BEGIN
    IF given IS NOT NULL THEN
        -- The line break ends a comment.
        RETURN CASE WHEN given = ANY (outbox._columns(relation)) THEN quote_ident(given) ELSE format(E'(%s\n)', given) END;
    ELSIF cardinality(candidates) = 1 THEN
        RETURN quote_ident(candidates[1]);
    ELSIF candidates = '{}' THEN
        RAISE undefined_column USING
            MESSAGE = format('no column of %s looks like the %s', relation, part),
            DETAIL = format('Its columns are %s.', outbox._listed(outbox._columns(relation))),
            HINT = format('Pass a column or an expression as %s.', part);
    END IF;
    RAISE ambiguous_column USING
        MESSAGE = format('the %s of %s could be any of %s', part, relation, outbox._listed(candidates)),
        HINT = format('Choose one, as in %s => %L.', part, candidates[1]);
END $$;

CREATE FUNCTION outbox._type_of(relation regclass, expression text) RETURNS regtype
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    type regtype;
BEGIN
    -- COALESCE with NULL looks through domains.
    EXECUTE format('SELECT pg_typeof(coalesce((SELECT %s FROM %s LIMIT 0), NULL))', expression, relation) INTO type;
    RETURN type;
END $$;

-- NULL for text that is not JSON.
CREATE FUNCTION outbox._try_json(payload text) RETURNS json LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN payload::json;
EXCEPTION WHEN data_exception OR statement_too_complex THEN
    RETURN NULL;
END $$;

-- The application may be used to leaving out the aggregate id or the event type, and its INSERT must not fail for that.
CREATE FUNCTION outbox._emit_adopted(
    id text, aggregate_type text, aggregate_id text, event_type text, payload json, payload_text text,
    payload_bytes bytea, headers jsonb, schema_version bigint
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    -- emit() refuses an empty id, and would invent one for NULL.
    id := coalesce(id, '');
    aggregate_id := coalesce(nullif(aggregate_id, ''), id);
    event_type := coalesce(nullif(event_type, ''), aggregate_type);
    headers := nullif(coalesce(outbox._trace_headers(), '{}') || headers, '{}');
    IF headers -> 'traceparent' = 'null' THEN
        headers := headers || coalesce(outbox._trace_headers(), '{}');
    END IF;
    payload := coalesce(payload, outbox._try_json(payload_text));
    IF payload IS NOT NULL THEN
        RETURN outbox.emit(aggregate_type, aggregate_id, event_type, payload, headers, schema_version, id);
    END IF;
    payload_bytes := coalesce(payload_bytes, convert_to(payload_text, 'UTF8'));
    IF payload_bytes IS NOT NULL THEN
        RETURN outbox.emit_bytes(aggregate_type, aggregate_id, event_type, payload_bytes, headers, schema_version, id);
    END IF;
    RETURN outbox.emit_tombstone(aggregate_type, aggregate_id, event_type, headers, schema_version, id);
END $$;

-- The three payload arguments of _emit_adopted().
CREATE FUNCTION outbox._payload_sql(relation regclass, payload text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    type regtype := outbox._type_of(relation, payload);
BEGIN
    IF type IN ('json'::regtype, 'jsonb'::regtype) THEN
        RETURN format('%s::json, NULL, NULL', payload);
    ELSIF (SELECT typcategory = 'S' FROM pg_type WHERE oid = type) THEN
        RETURN format('NULL, %s::text, NULL', payload);
    ELSIF type = 'bytea'::regtype THEN
        RETURN format('NULL, NULL, %s', payload);
    END IF;
    RAISE datatype_mismatch USING
        MESSAGE = format('the payload %s is of type %s', replace(payload, E'\n', ''), type),
        HINT = 'Pass a column or an expression of type jsonb, json, text or bytea as payload.';
END $$;

CREATE FUNCTION outbox._headers_sql(relation regclass, headers jsonb, headers_from text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sql text := '''{}''::jsonb';
    header record;
BEGIN
    IF jsonb_typeof(headers) <> 'object' OR jsonb_path_exists(headers, 'strict $.* ? (@.type() != "string")', silent => true) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'headers must map each name to a column or an expression',
            HINT = 'Pass an object of strings, such as {"traceId": "trace_id"}.';
    END IF;
    IF headers_from IS NOT NULL THEN
        sql := format('coalesce(nullif(%s::jsonb, ''null''), %s)', outbox._mapping(relation, 'headers_from', headers_from), sql);
    END IF;
    FOR header IN SELECT key, outbox._mapping(relation, 'header', value) AS value FROM jsonb_each_text(headers) LOOP
        sql := sql || format(' || jsonb_build_object(%L, %s)', header.key, format(
            CASE WHEN outbox._type_of(relation, header.value) IN ('text'::regtype, 'varchar'::regtype)
                THEN '%s' ELSE 'outbox._to_jsonb(%s) #>> ''{}''' END,
            header.value));
    END LOOP;
    RETURN sql;
END $$;

-- Rows of one transaction share their time. A serial id tells them apart, or else their place in the table.
CREATE FUNCTION outbox._backfill_order(relation regclass, id text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    times constant text[] := '{createdat, createdon, created, insertedat, occurredat, occurredon, timestamp}';
    serial boolean := outbox._type_of(relation, id) IN ('smallint'::regtype, 'integer'::regtype, 'bigint'::regtype);
BEGIN
    IF serial AND outbox._columns_like(relation, times) = '{}' THEN
        RETURN id;
    END IF;
    RETURN outbox._mapping(relation, 'backfill_order', NULL, times) || ', ' || CASE WHEN serial THEN id ELSE 'ctid' END;
END $$;

-- Chooses the rows once, so that exactly those that were emitted are marked or deleted. Returns their number.
CREATE FUNCTION outbox._backfill(relation regclass, condition text, ordering text, emit_sql text, tidy_sql text)
RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    sent bigint;
BEGIN
    -- A volatile output column is computed after the sort.
    EXECUTE format(
        E'WITH _outbox_sent AS MATERIALIZED (
              SELECT tableoid AS part, ctid AS place, %s AS _outbox_event FROM %s AS new WHERE %s ORDER BY %s\n
          ) %s SELECT count(_outbox_event) FROM _outbox_sent',
        emit_sql, relation, condition, ordering,
        ', tidied AS (' || format(tidy_sql, relation) || ' WHERE (tableoid, ctid) IN (SELECT part, place FROM _outbox_sent))')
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

-- The body is only ever run as outbox_trigger.
CREATE FUNCTION outbox._create_adopter(name name, body text, table_owner regrole) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
BEGIN
    -- The table's owner needs the function to add partitions.
    EXECUTE format(
        'CREATE FUNCTION outbox_adopted.%1$I() RETURNS trigger
             LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %2$L;
         ALTER FUNCTION outbox_adopted.%1$I() OWNER TO outbox_trigger;
         ALTER FUNCTION outbox_adopted.%1$I() DEPENDS ON EXTENSION outbox;
         REVOKE ALL ON FUNCTION outbox_adopted.%1$I() FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION outbox_adopted.%1$I() TO outbox_admin, %3$s',
        name, body, table_owner);
END $$;

-- `statement` is a format whose one argument is the table or partition.
CREATE FUNCTION outbox._create_tidier(name name, statement text, table_owner regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lent boolean := NOT has_schema_privilege(table_owner, 'outbox_adopted', 'CREATE');
BEGIN
    IF lent THEN
        EXECUTE format('GRANT CREATE ON SCHEMA outbox_adopted TO %s', table_owner);
    END IF;
    EXECUTE format(
        'CREATE FUNCTION outbox_adopted.%1$I(regclass, tid) RETURNS void
             LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
             SET enable_seqscan = off SET jit = off AS %2$L;
         REVOKE ALL ON FUNCTION outbox_adopted.%1$I(regclass, tid) FROM PUBLIC;
         GRANT EXECUTE ON FUNCTION outbox_adopted.%1$I(regclass, tid) TO outbox_trigger;
         ALTER FUNCTION outbox_adopted.%1$I(regclass, tid) DEPENDS ON EXTENSION outbox;
         ALTER FUNCTION outbox_adopted.%1$I(regclass, tid) OWNER TO %3$s',
        name, format('BEGIN EXECUTE format(%L, $1) USING $2; END', statement || ' WHERE ctid = $1'), table_owner);
    IF lent THEN
        EXECUTE format('REVOKE CREATE ON SCHEMA outbox_adopted FROM %s', table_owner);
    END IF;
END $$;

-- Also those of tables that were dropped.
CREATE FUNCTION outbox._drop_unused_adopters() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unused regprocedure;
BEGIN
    FOR unused IN
        SELECT oid FROM pg_proc WHERE pronamespace = 'outbox_adopted'::regnamespace AND proname NOT IN (
            SELECT used.proname FROM pg_trigger JOIN pg_proc AS used ON used.oid = tgfoid)
    LOOP
        EXECUTE format('DROP FUNCTION %s', unused);
    END LOOP;
END $$;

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
        PERFORM outbox._create_tidier(name, tidy_sql, outbox._owner(relation));
    END IF;
    PERFORM outbox._create_adopter(name, format(
        E'#variable_conflict use_column\nBEGIN\n    PERFORM %s\n    FROM (SELECT NEW.*) AS inserted WHERE %s;\n%s    RETURN NULL;\nEND',
        emit_sql, condition, CASE WHEN tidy_sql IS NOT NULL THEN
            format(E'    IF FOUND THEN PERFORM outbox_adopted.%I(TG_RELID, NEW.ctid); END IF;\n', name) END
    ), outbox._owner(relation));
    -- The argument lists the columns that must stay. A word in a literal may add one too many, which is the safe side.
    EXECUTE format(
        'CREATE OR REPLACE TRIGGER _outbox_adopt AFTER INSERT ON %s FOR EACH ROW EXECUTE FUNCTION outbox_adopted.%I(%L)',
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
BEGIN
    IF gone <> '{}' THEN
        RAISE dependent_objects_still_exist USING
            MESSAGE = format('the events of %s need the column %s', adoption.tgrelid::regclass, outbox._listed(gone)),
            HINT = 'In one transaction, call outbox.unadopt(), alter the table, and call outbox.adopt() again.';
    END IF;
    -- Changes nothing, but has every session plan it again for the columns' new types.
    EXECUTE format('ALTER FUNCTION %s VOLATILE', adoption.tgfoid::regprocedure);
END $$;

GRANT EXECUTE ON FUNCTION outbox._try_json, outbox._emit_adopted TO outbox_trigger, outbox_admin;
GRANT EXECUTE ON FUNCTION
    outbox._columns_like, outbox._columns_in, outbox._mapping, outbox._type_of, outbox._payload_sql, outbox._headers_sql,
    outbox._backfill_order, outbox._backfill, outbox._check_mapping, outbox._create_adopter, outbox._create_tidier,
    outbox._drop_unused_adopters, outbox.adopt, outbox.unadopt
TO outbox_admin;
