-- Set only in the rows of an ordered endpoint. Such a row's `queue` is 3 higher if it is the first of its key,
-- and 6 higher otherwise.
alter table backlog
    add order_key bigint,  -- a hash of the endpoint and the payment id or message key
    add sequence bigint;  -- the event's version
create index on backlog (endpoint, order_key, sequence) where order_key is not null;

-- The keys whose rows changed outside a checkpoint. The partition's owner unblocks the first row of each.
create table backlog_changed_keys (
    endpoint uuid not null,
    order_key bigint not null,
    partition int not null
);
