-- A row is read once and then deleted, so compressing its value would only cost CPU.
alter table outbox alter value set storage external;
