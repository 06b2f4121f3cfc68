CREATE VIEW outbox.sagas AS
SELECT name, saga_id, version, saga.state, reason,
    defined.steps -> open.step ->> 'name' AS step, open.id AS command_id, open.attempt,
    CASE WHEN open.state = 'awaited' AND open.delivered THEN
        (SELECT ticked_at + (open.due - reading) FROM outbox._saga_clock)
    END AS times_out_at,
    deadline_at, error, data, started_at, finished_at,
    (
        SELECT jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
            'at', at, 'what', what, 'step', defined.steps -> entry.step -> 'name', 'detail', detail)) ORDER BY number)
        FROM outbox._saga_history AS entry WHERE entry.name = saga.name AND entry.saga_id = saga.saga_id
    ) AS history
FROM outbox._sagas AS saga
JOIN outbox._saga_definitions AS defined USING (name, version)
LEFT JOIN LATERAL (
    SELECT id, step, state, attempt, delivered, due FROM outbox._saga_commands AS command
    WHERE command.name = saga.name AND command.saga_id = saga.saga_id AND command.state <> 'closed'
    ORDER BY command.state = 'exhausted' DESC, step DESC LIMIT 1
) AS open ON true;

COMMENT ON VIEW outbox.sagas IS 'Each saga''s state, the command whose reply it waits for, and its history.';
GRANT SELECT ON outbox.sagas TO outbox_emitter, outbox_admin;

-- For outbox.status.
CREATE FUNCTION outbox._stuck_sagas() RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT count(*) FROM outbox._sagas WHERE state = 'stuck' OR error IS NOT NULL);
