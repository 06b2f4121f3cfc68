-- Turns the arguments of adopt() into SQL over a row. None of this runs for an event.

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

-- Whether a SET list may move a row to another partition.
CREATE FUNCTION outbox._moves_rows(relation regclass, assignments text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (
    SELECT FROM pg_partition_tree(pg_partition_root(relation))
    WHERE outbox._columns_in(relation, pg_get_partkeydef(relid)) && outbox._columns_in(relation, assignments));

GRANT EXECUTE ON FUNCTION
    outbox._columns_like, outbox._columns_in, outbox._mapping, outbox._type_of, outbox._payload_sql, outbox._headers_sql,
    outbox._backfill_order, outbox._moves_rows
TO outbox_admin;
