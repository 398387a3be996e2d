-- The start of a failed attempt's response, with the endpoint's secrets redacted. By default, only the operator
-- sees the response of a host that was in TIDINGS_EGRESS_EXEMPT at the time.
alter table retry_attempts add response_body text, add is_exempt_host boolean;

-- A batch's response may quote any of its events, so erasing one event clears the body in the others' attempts.
alter table retry_attempts add response_batch_id text;  -- set only with `response_body`
create index on retry_attempts (response_batch_id) where response_batch_id is not null;
create table erased_batches (
    id text primary key,
    delivery uuid not null  -- retention deletes the row with this delivery's history partition
);
