-- What `outbox import-debezium` leaves to the database, which knows the columns' types: arguments for adopt() that
-- make the bytes that Debezium and Kafka Connect's converters made. None of these runs for an event.

-- The tables that a table.include.list matches. A partition stands for its partitioned table.
CREATE FUNCTION outbox.debezium_tables(VARIADIC patterns text[]) RETURNS SETOF regclass
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT coalesce(pg_partition_root(class.oid), class.oid::regclass)
    FROM pg_class AS class JOIN pg_namespace ON pg_namespace.oid = relnamespace, unnest(patterns) AS pattern
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND nspname !~ '^(outbox$|information_schema$|pg_)'
        AND nspname || '.' || relname ~* ('^(?:' || pattern || ')$');
    IF NOT FOUND THEN
        RAISE undefined_table USING
            MESSAGE = format('no table matches %s', outbox._listed(patterns)),
            HINT = 'Run this in the connector''s database.';
    END IF;
END $$;

CREATE FUNCTION outbox._cannot_reproduce(name text, reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING
        MESSAGE = pg_catalog.format('cannot reproduce what Debezium makes of the column "%s"', name),
        DETAIL = reason,
        HINT = 'Give outbox.adopt() an expression of your own for it.';
END $$;

-- A column as Debezium hands it to a converter: Connect's type, the SQL of its value, and its schema as JSON, which
-- is NULL where it would hold more than is known here.
CREATE FUNCTION outbox._connect_field(relation regclass, name text, OUT type text, OUT sql text, OUT schema text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    attribute pg_attribute := (SELECT a FROM pg_attribute AS a WHERE attrelid = relation AND attname = name AND attnum > 0);
    column_type text := (SELECT CASE typtype WHEN 'e' THEN 'enum' ELSE typname END FROM pg_type WHERE oid = attribute.atttypid);
    -- A time with a zone has as many decimals as its column.
    fraction text := CASE attribute.atttypmod WHEN -1 THEN '.US' WHEN 0 THEN '' ELSE '.FF' || attribute.atttypmod END;
    logical text;
BEGIN
    IF column_type IS NULL THEN
        RAISE undefined_column USING MESSAGE = format('%s has no column "%s"', relation, name);
    END IF;
    IF column_type = 'timestamp' AND attribute.atttypmod BETWEEN 0 AND 3 THEN
        column_type := 'milliseconds';
    END IF;
    SELECT connect_type, format(template, quote_ident(name), fraction), logical_name
    INTO type, sql, logical FROM (VALUES
        ('{text, varchar, citext}'::text[], 'string', '%s::text', ''),
        ('{bpchar}', 'string', 'textin(bpcharout(%s))', ''),
        ('{enum}', 'string', '%s::text', NULL),
        ('{uuid}', 'string', '%s::text', 'Uuid'),
        ('{json, jsonb}', 'string', '%s::text', 'Json'),
        ('{bytea}', 'bytes', 'translate(encode(%s, ''base64''), chr(10), '''')', ''),
        ('{bool}', 'boolean', '%s', ''),
        ('{int2}', 'int16', '%s', ''),
        ('{int4}', 'int32', '%s', ''),
        ('{int8}', 'int64', '%s', ''),
        ('{date}', 'int32', '(%s - date ''epoch'')', NULL),
        ('{milliseconds}', 'int64', '(extract(epoch FROM %s) * 1000)::bigint', NULL),
        ('{timestamp}', 'int64', '(extract(epoch FROM %s) * 1000000)::bigint', NULL),
        ('{timestamptz}', 'string', 'to_char(%s AT TIME ZONE ''UTC'', ''YYYY-MM-DD"T"HH24:MI:SS%s"Z"'')', NULL)
    ) AS known (column_types, connect_type, template, logical_name) WHERE column_type = ANY (column_types);
    IF NOT FOUND THEN
        PERFORM outbox._cannot_reproduce(name, format('It is of type %s.', attribute.atttypid::regtype));
    END IF;
    IF NOT attribute.atthasdef THEN
        schema := format('{"type":"%s","optional":%s', type, (NOT attribute.attnotnull)::text)
            || CASE logical WHEN '' THEN '' ELSE ',"name":"io.debezium.data.' || logical || '","version":1' END || '}';
    END IF;
END $$;

CREATE FUNCTION outbox._connect_schema(relation regclass, name text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema text := (outbox._connect_field(relation, name)).schema;
BEGIN
    IF schema IS NULL THEN
        PERFORM outbox._cannot_reproduce(name, 'With schemas.enable, its default or its type is part of the record.');
    END IF;
    RETURN schema;
END $$;

CREATE FUNCTION outbox.debezium_header(relation regclass, name text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    field record := outbox._connect_field(relation, name);
BEGIN
    IF field.type = 'bytes' THEN
        PERFORM outbox._cannot_reproduce(name, 'It is of type bytea, and headers are text.');
    END IF;
    RETURN field.sql;
END $$;

-- The relay wraps the key, so this checks that its template was made for this column: for its Connect type, or,
-- with schemas, for its whole schema.
CREATE FUNCTION outbox.debezium_key(relation regclass, name text, converter text, schema text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    field record := outbox._connect_field(relation, name);
    actual text := CASE converter
        WHEN 'json-with-schemas' THEN outbox._connect_schema(relation, name)
        ELSE format('{"type":"%s"}', field.type)
    END;
BEGIN
    IF converter IN ('string', 'binary') THEN
        PERFORM outbox._check_bytes(name, field.type, converter);
        RETURN CASE converter WHEN 'binary' THEN format('encode(%I, ''hex'')', name) ELSE field.sql END;
    END IF;
    IF actual <> schema AND (converter = 'json-with-schemas' OR field.type <> schema::json ->> 'type') THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('the relay''s key was made for another type than that of the column "%s"', name),
            DETAIL = 'The records would have other keys, and go to other partitions.',
            HINT = format('Run outbox import-debezium again with --key-schema %L.', actual);
    END IF;
    RETURN field.sql;
END $$;

CREATE FUNCTION outbox._check_bytes(name text, type text, converter text) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT outbox._cannot_reproduce(name, 'The binary converter takes bytea and nothing else, and the string converter no bytea.')
    WHERE (type = 'bytes') <> (converter = 'binary');
END;

-- `envelope` maps the names of the members beside "payload" to columns, in their order.
CREATE FUNCTION outbox.debezium_value(
    relation regclass, name text, converter text,
    expand boolean DEFAULT false, envelope json DEFAULT NULL, tombstone_on_empty boolean DEFAULT false
) RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    field record := outbox._connect_field(relation, name);
    sql text := format('to_json(%s)::text', field.sql);
    member record;
BEGIN
    IF converter IN ('string', 'binary') THEN
        PERFORM outbox._check_bytes(name, field.type, converter);
        sql := CASE converter WHEN 'binary' THEN quote_ident(name) ELSE format('(%s)::text', field.sql) END;
    ELSE
        IF expand AND field.type = 'string' THEN
            sql := format('coalesce(CASE WHEN left(%1$s, 1) IN (''{'', ''['') THEN outbox._try_json(%1$s)::text END, %2$s)',
                field.sql, sql);
        END IF;
        sql := format('coalesce(%s, ''null'')', sql);
        IF envelope IS NOT NULL THEN
            sql := '''{"payload":'' || ' || sql;
            FOR member IN SELECT key, (outbox._connect_field(relation, value)).sql FROM json_each_text(envelope) LOOP
                sql := format('%s || %L || coalesce(to_json(%s)::text, ''null'')', sql, format(',%s:', to_json(member.key)), member.sql);
            END LOOP;
            sql := sql || ' || ''}''';
        ELSIF converter = 'json-with-schemas' THEN
            sql := format('%L || %s || ''}''', format('{"schema":%s,"payload":', outbox._connect_schema(relation, name)), sql);
        END IF;
        sql := format('(%s)::json', sql);
    END IF;
    IF NOT tombstone_on_empty THEN
        RETURN sql;
    END IF;
    -- Java trims every character up to the space, and takes no bytes for empty.
    RETURN format('CASE WHEN %s THEN %s END',
        CASE field.type WHEN 'string' THEN format('%s ~ %L', field.sql, '[^\x01-\x20]') ELSE format('%I IS NOT NULL', name) END, sql);
END $$;

GRANT EXECUTE ON FUNCTION
    outbox.debezium_tables, outbox._cannot_reproduce, outbox._connect_field, outbox._connect_schema, outbox._check_bytes,
    outbox.debezium_header, outbox.debezium_key, outbox.debezium_value
TO outbox_admin;
