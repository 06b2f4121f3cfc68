-- What sagas do. A version never changes, so a running saga keeps the one that it started with.

CREATE TABLE outbox._saga_definitions (
    name             text COLLATE "C",
    version          integer,
    -- As outbox._checked_step() returns them.
    steps            jsonb NOT NULL,
    deadline_seconds numeric,
    -- Of the events that tell of a saga's end.
    aggregate_type   text NOT NULL,
    PRIMARY KEY (name, version)
);
SELECT pg_extension_config_dump('outbox._saga_definitions', '');

-- The checks below raise a bare message, which define_saga() turns into the detail of its own error.
CREATE FUNCTION outbox._expect(holds boolean, complaint text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF holds IS NOT TRUE THEN
        RAISE '%', complaint USING ERRCODE = 'invalid_parameter_value';
    END IF;
END $$;

CREATE FUNCTION outbox._expect_object(what text, value jsonb, fields text[]) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT outbox._expect(jsonb_typeof(value) = 'object', what || ' must be a JSON object');
    SELECT outbox._expect(false, format('%s has the unknown field %s, and may have %s',
        what, to_json(left(field, 200)), array_to_string(fields, ', ')))
    FROM jsonb_object_keys(value - fields) AS field;
END;

CREATE FUNCTION outbox._expect_name(what text, value jsonb) RETURNS void LANGUAGE sql
RETURN outbox._expect(
    jsonb_typeof(value) = 'string' AND octet_length(value #>> '{}') BETWEEN 1 AND 200,
    what || ' must be a string of 1 to 200 bytes');

CREATE FUNCTION outbox._expect_aggregate_type(what text, value jsonb) RETURNS void LANGUAGE sql
BEGIN ATOMIC
    SELECT outbox._expect_name(what, value);
    SELECT outbox._expect(value #>> '{}' ~ '^[A-Za-z0-9._-]+$',
        what || ' becomes part of a topic''s name, so it may hold only ASCII letters, digits, ".", "_" and "-"');
END;

CREATE FUNCTION outbox._checked_seconds(what text, duration text) RETURNS numeric
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM outbox._expect(duration::interval > '0' AND duration::interval <= '10 years', 'out of range');
    RETURN trim_scale(extract(epoch FROM duration::interval));
EXCEPTION WHEN data_exception THEN
    PERFORM outbox._expect(false, what || ' must be a duration such as "30s", above zero and at most 10 years');
END $$;

-- A command or a compensation.
CREATE FUNCTION outbox._checked_message(what text, message jsonb) RETURNS jsonb LANGUAGE sql
BEGIN ATOMIC
    SELECT outbox._expect_aggregate_type(what || '.aggregate_type', message -> 'aggregate_type');
    SELECT outbox._expect_name(what || '.event_type', message -> 'event_type');
    SELECT outbox._expect_name(what || '.key', message -> 'key') WHERE message ? 'key';
    SELECT outbox._expect(message ->> 'schema_version' ~ '^[0-9]{1,18}$', what || '.schema_version must be a whole number')
    WHERE message ? 'schema_version';
    SELECT message || jsonb_build_object('timeout', outbox._checked_seconds('timeout', message ->> 'timeout'));
END;

-- Fills in the defaults, and gives the command and the compensation each its time-out in seconds.
CREATE FUNCTION outbox._checked_step(step jsonb) RETURNS jsonb LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    fields text[] := '{aggregate_type, event_type, key, schema_version}';
    command jsonb := step -> 'command';
    compensation jsonb := step -> 'compensation';
    name jsonb := coalesce(step -> 'name', command -> 'event_type');
BEGIN
    PERFORM outbox._expect_object('the step', step, '{name, command, compensation, timeout}');
    PERFORM outbox._expect_object('command', command, fields);
    command := outbox._checked_message('command', command || jsonb_build_object('timeout', step -> 'timeout'));
    PERFORM outbox._expect_name('name', name);
    IF compensation IS NOT NULL THEN
        PERFORM outbox._expect_object('compensation', compensation, fields || '{timeout, attempts}');
        compensation := outbox._checked_message('compensation', command - 'event_type' || '{"attempts": 8}' || compensation);
        PERFORM outbox._expect(compensation ->> 'attempts' ~ '^([1-9][0-9]?|100)$',
            'compensation.attempts must be a whole number from 1 to 100');
    END IF;
    RETURN jsonb_strip_nulls(jsonb_build_object('name', name, 'command', command, 'compensation', compensation));
END $$;

CREATE FUNCTION outbox.define_saga(
    name text, steps outbox.anytext, deadline interval DEFAULT NULL, aggregate_type text DEFAULT NULL
) RETURNS integer LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$
#variable_conflict use_variable
DECLARE
    defined outbox._saga_definitions := ROW(name, NULL, '[]', NULL, coalesce(aggregate_type, name));
    newest outbox._saga_definitions;
    culprit text := format('the saga %s', to_json(name));
    given jsonb;
    step jsonb;
BEGIN
    PERFORM outbox._require_text('name', name, 200), outbox._require_text('steps', steps::text, 1000000);
    given := jsonb_strip_nulls(steps::text::jsonb);
    BEGIN
        PERFORM outbox._expect_aggregate_type('aggregate_type, which defaults to the name,', to_jsonb(defined.aggregate_type));
        IF deadline IS NOT NULL THEN
            defined.deadline_seconds := outbox._checked_seconds('deadline', deadline::text);
        END IF;
        PERFORM outbox._expect(jsonb_typeof(given) = 'array', 'steps must be a JSON array');
        PERFORM outbox._expect(jsonb_array_length(given) BETWEEN 1 AND 100, 'there must be 1 to 100 steps');
        FOR number IN 1..jsonb_array_length(given) LOOP
            step := given -> (number - 1);
            culprit := format('step %s%s of the saga %s', number,
                ' (' || to_json(left(coalesce(step ->> 'name', step #>> '{command, event_type}'), 200)) || ')', to_json(name));
            step := outbox._checked_step(step);
            PERFORM outbox._expect(NOT defined.steps @> jsonb_build_array(jsonb_build_object('name', step -> 'name')),
                'an earlier step has the same name');
            defined.steps := defined.steps || step;
        END LOOP;
    EXCEPTION WHEN invalid_parameter_value THEN
        RAISE '% is not valid', culprit USING
            ERRCODE = 'invalid_parameter_value',
            DETAIL = format('Checking it showed that %s.', SQLERRM),
            HINT = 'Steps look like [{"name": "charge", "command": {"aggregate_type": "Payment", "event_type": "Charge"}, '
                '"compensation": {"event_type": "Refund"}, "timeout": "30s"}].';
    END;

    -- Several copies of an application may define their sagas at once. Readers are not held up.
    LOCK outbox._saga_definitions IN SHARE ROW EXCLUSIVE MODE;
    SELECT * INTO newest FROM outbox._saga_definitions AS old WHERE old.name = name ORDER BY old.version DESC LIMIT 1;
    defined.version := newest.version;
    IF defined IS DISTINCT FROM newest THEN
        defined.version := coalesce(newest.version, 0) + 1;
        INSERT INTO outbox._saga_definitions SELECT defined.*;
    END IF;
    RETURN defined.version;
END $$;

GRANT EXECUTE ON FUNCTION outbox.define_saga TO outbox_emitter, outbox_admin;
