-- A run's own result. History keeps only a delivery's best run. `state` is null until the first update.
alter table runs add state text, add reason text;

-- Infer the result of each existing run. The projector overwrites it if the run has a later update.
update runs r set (state, reason) = (
    select case
        when a.has_succeeded then 'delivered'
        when d.run = r.run and d.state not in ('pending', 'delivered') then d.state
        when d.state = 'pending' or exists (select from backlog b where (b.endpoint, b.id) = (d.endpoint, d.id))
            then case when a.attempt_count > 0 then 'pending' end
        when a.attempt_count > 0 then 'dead'
        when exists (select from replay_jobs j where j.id = r.job and j.state = 'cancelled') then 'skipped'
    end, case when d.run = r.run then d.reason end
    from deliveries d, lateral (
        select count(*), bool_or(status between 200 and 299) from retry_attempts
        where id = r.delivery and run = r.run
    ) a (attempt_count, has_succeeded)
    where d.id = r.delivery
);

alter table replay_jobs
    -- Set if the job belongs to this endpoint's tenant. Erasing the tenant deletes the job.
    add endpoint uuid references endpoints (internal_id) on delete cascade,
    add author_type text,  -- operator, user or key
    add author_name text,  -- erasing a user clears the user's id here
    add target_endpoints text[] not null default '{}',  -- the internal ids that have a matched delivery
    add deferred_endpoints text[] not null default '{}';  -- ordered endpoints that wait for the next pass
create index on replay_jobs (endpoint, id) where endpoint is not null;

create table replay_previews (
    id uuid primary key,  -- the `previewToken`
    endpoint uuid references endpoints (internal_id) on delete cascade,  -- null for the operator's preview
    job uuid references replay_jobs on delete cascade,  -- the job that the preview has started
    created_at bigint not null default now_ms()
);
create index on replay_previews (endpoint, created_at);
create index on replay_previews (job) where job is not null;

-- The ids of the deliveries that a preview or a job has counted, in sorted chunks.
create table replay_matches (
    match_set uuid,  -- the id of the preview or the job
    last_id uuid,
    ids uuid[] not null,
    created_at bigint not null default now_ms(),
    primary key (match_set, last_id)
);

-- The matched deliveries for which a job started no run.
create table replay_items (
    job uuid references replay_jobs on delete cascade,
    delivery uuid,
    run int,  -- the existing run whose result the job reports; null if the delivery is withheld
    reason text,  -- why the delivery is withheld
    primary key (job, delivery)
);
