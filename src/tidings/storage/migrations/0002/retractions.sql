-- The events that can end a payment. `tidings cancel` counts the payments that it leaves ended.
create index on events (id)
    where kind = 'payments' and type in ('payment.completed', 'payment.refunded', 'payment.cancelled');
