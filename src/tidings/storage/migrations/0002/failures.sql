-- Why failures disabled the endpoint. Null while they have not.
alter table endpoint_health add disabled_reason text;
update endpoint_health h set disabled_reason = case
    when e.kind = 'audit' then 'too_many_dead_deliveries' when h.last_status = 410 then 'gone'
    else 'failing_too_long'
end from endpoints e where e.internal_id = h.endpoint and h.disabled;

-- The two indexes below find the deliveries whose last attempt failed. A success writes to neither.

-- The undelivered deliveries that may have an attempt. Bits 4 to 22 of `rank` count the attempts of `run`.
create index on deliveries (endpoint, id)
    where state <> 'delivered' and (state = 'dead' or run > 0 or rank & 8388592 <> 0);

-- A `delivered` row keeps that state, so a later run that fails shows only here.
alter table retry_attempts add failed_endpoint uuid;  -- set only if the attempt failed and `run` > 0
update retry_attempts a set failed_endpoint = d.endpoint from deliveries d
where d.id = a.id and a.run > 0 and coalesce(a.status, 0) not between 200 and 299;
create index on retry_attempts (failed_endpoint, id) where failed_endpoint is not null;
